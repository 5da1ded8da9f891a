use std::collections::HashSet;

use bytes::Buf;
use rdma_heap::Arena;

#[test]
fn buffers_compare_and_hash_by_their_bytes_and_not_their_capacity() {
    let arena = Arena::builder().build().unwrap();
    let (tight, mut roomy) = (arena.alloc_copy(b"key").unwrap(), arena.alloc(4096).unwrap());
    roomy.extend_from_slice(b"key").unwrap();
    let view = arena.alloc_copy(b"a key").unwrap().share().slice(2..).unwrap();
    assert!(tight == roomy && tight == view && view == b"key" && view != b"ke");

    let buffers = HashSet::from([tight, roomy]);
    assert!(buffers.len() == 1 && buffers.contains(&b"key"[..]) && !buffers.contains(&b"other"[..]));
    assert!(HashSet::from([view]).contains(&b"key"[..]));

    let [mut one, other] = [(); 2].map(|()| arena.alloc_typed::<u32>(2).unwrap());
    assert_eq!(one, other);
    one[1] = 7;
    assert!(one != other && one == [0, 7][..]);
    assert_eq!(HashSet::from([one, other, arena.alloc_typed(2).unwrap()]).len(), 2);
}

#[test]
fn reading_a_view_as_a_buf_copies_nothing_and_moves_no_other_view() {
    let whole = Arena::builder().build().unwrap().alloc_copy(b"\x00\x05hello!").unwrap().share();
    let mut reader = whole.clone();
    let len = reader.get_u16();
    let body = reader.copy_to_bytes(len.into());
    assert_eq!((&body[..], body.as_ptr()), (&b"hello"[..], whole[2..].as_ptr()));
    assert_eq!((reader.remaining(), reader.chunk(), whole.len()), (1, &b"!"[..], 8));
    assert!(reader.try_get_u16().is_err());
}

#[test]
#[should_panic = "cannot advance by 3 in a view of 2"]
fn a_view_cannot_be_advanced_into_its_neighbour() {
    let whole = Arena::builder().build().unwrap().alloc_copy(b"abcd").unwrap().share();
    whole.slice(..2).unwrap().copy_to_bytes(3);
}

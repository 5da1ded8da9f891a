use bytes::{BufMut, Bytes};
use rdma_heap::{Arena, Descriptor, TypedBuffer, offset_of};
use rdma_heap_test_support::*;

#[test]
fn collections_live_in_an_arena_and_meet_its_limit() {
    let arena = Arena::builder().limit(8 * MIB).build().unwrap();
    let mut map = hashbrown::HashMap::new_in(arena.clone());
    let mut numbers = allocator_api2::vec::Vec::new_in(&arena);
    for n in 0..50_000u64 {
        map.insert(n, n * n);
        numbers.push(n);
    }
    assert!(
        offset_of(&map[&777]).is_some() && offset_of(numbers.as_ptr()).is_some() && map[&777] == 777 * 777
    );
    assert!(numbers.try_reserve(MIB).is_err());
    drop((map, numbers, allocator_api2::boxed::Box::new_in((), &arena)));
    assert_eq!(arena.stats().in_use.current, 0);
}

#[test]
fn a_buffer_becomes_bytes_with_no_copy() {
    let arena = Arena::builder().build().unwrap();
    let mut buffer = arena.alloc(8).unwrap();
    buffer.put_u32(0x0102_0304);
    assert_eq!(buffer.remaining_mut(), 4);
    let (address, bytes) = (buffer.as_ptr(), Bytes::from(buffer));
    assert_eq!((bytes.as_ptr(), &bytes[..]), (address, &[1, 2, 3, 4][..]));
    drop(bytes);
    assert_eq!(arena.stats().in_use.current, 0);
}

#[test]
fn typed_buffers_check_their_length() {
    let arena = Arena::builder().build().unwrap();
    assert_eq!(arena.alloc_typed::<[f32; 3]>(5).unwrap()[..], [[0.0; 3]; 5]);
    assert!(arena.alloc_typed::<u64>(usize::MAX / 4).is_err());
    assert_eq!(TypedBuffer::<u16>::try_from(arena.alloc_copy(&[1; 4]).unwrap()).unwrap()[..], [257; 2]);
    assert_eq!(TypedBuffer::<u16>::try_from(arena.alloc_copy(&[1; 3]).unwrap()).unwrap_err().len(), 3);
}

#[test]
fn a_descriptor_survives_serialisation() {
    let descriptor = Descriptor { address: 1 << 46, length: 4096, rkey: 7u32 };
    let json = serde_json::to_string(&descriptor).unwrap();
    assert_eq!(json, r#"{"address":70368744177664,"length":4096,"rkey":7}"#);
    assert_eq!(serde_json::from_str::<Descriptor>(&json).unwrap(), descriptor);
    assert_eq!(descriptor.slice(96, 4000).map(|part| part.address), Some((1 << 46) + 96));
    assert_eq!(descriptor.slice(97, 4000), None);
}

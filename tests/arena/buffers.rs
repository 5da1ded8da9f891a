use std::io::Write;

use rdma_heap::testing::TestDevice;
use rdma_heap::{Arena, Buffer, ErrorKind, ExposedArena, ExposedBuffer, SharedBuffer, attach};
use rdma_heap_test_support::*;

fn arena() -> Arena {
    Arena::builder().build().unwrap()
}

#[test]
fn handles_and_buffers_cross_threads() {
    fn is_shareable<T: Send + Sync + 'static>() {}
    is_shareable::<(
        Arena,
        ExposedArena,
        Buffer,
        ExposedBuffer,
        SharedBuffer,
        rdma_heap::Attachment,
        rdma_heap::Error,
    )>();
    let arena = arena();
    let buffer = arena.alloc_copy(b"moved").unwrap();
    std::thread::spawn(move || assert_eq!(&buffer[..], b"moved")).join().unwrap();
    assert_eq!(arena.stats().in_use.current, 0);
}

#[test]
fn a_buffer_behaves_like_a_vec_that_cannot_grow() {
    let mut buffer = arena().alloc(10).unwrap();
    assert_eq!((buffer.len(), buffer.capacity(), buffer.spare_capacity_mut().len()), (0, 10, 10));
    buffer.extend_from_slice(b"abcd").unwrap();
    assert_mentions(&buffer.extend_from_slice(b"1234567").unwrap_err(), &["7 more", "4 of 10"]);
    assert!(buffer.resize(11, 0).is_err());
    buffer.resize(6, b'.').unwrap();
    assert_eq!(buffer.write(b"123456").unwrap(), 4);
    assert_eq!(&buffer[..], b"abcd..1234");
    buffer.truncate(20);
    buffer.resize(2, 0).unwrap();
    assert_eq!(&buffer[..], b"ab");
}

#[test]
fn every_size_and_alignment_is_served_and_zeroed_on_request() {
    let arena = arena();
    for size in [0, 1, 17, 4096, 8000, 32 * KIB, 32 * KIB + 1, MIB + 1, 5 * MIB] {
        drop(arena.alloc_copy(&vec![0xEE; size]).unwrap());
        assert!(arena.alloc_zeroed(size).unwrap()[..] == vec![0; size]);
        for align in (0..=32).step_by(4).map(|shift| 1 << shift) {
            let buffer = arena.alloc_aligned(size, align).unwrap();
            assert!(buffer.as_ptr().addr().is_multiple_of(align.max(16)) && buffer.capacity() == size);
        }
    }
    for (size, align) in [(1, 0), (1, 24), (usize::MAX, 1)] {
        assert_eq!(arena.alloc_aligned(size, align).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    assert_eq!(arena.alloc(1 << 60).unwrap_err().kind(), ErrorKind::OutOfMemory);
}

#[test]
fn a_transfer_can_own_a_buffer_through_its_wr_id() {
    let (arena, nic) = (arena(), attach(TestDevice::new()).unwrap());
    let mut buffer = arena.alloc(100).unwrap();
    let sink = nic.locate_mut(buffer.spare_capacity_mut()).unwrap();
    nic.device().check_sink(&sink).unwrap();
    let (target, wr_id) = (sink.as_mut_ptr(), buffer.into_wr_id());
    // Whoever posted the receive goes away, and others allocate.
    let others: Vec<_> = (0..100).map(|_| arena.alloc_zeroed(100).unwrap()).collect();
    drop(arena);
    // SAFETY: we play the NIC, and then the completion handler.
    let received = unsafe {
        target.write_bytes(9, 60);
        let mut buffer = Buffer::from_wr_id(wr_id);
        buffer.set_len(60);
        buffer
    };
    assert_eq!((&received[..], received.capacity()), (&[9; 60][..], 100));
    assert!(others.iter().all(|other| other[..] == [0; 100]));
}

#[test]
fn views_share_a_buffer_until_the_last_goes() {
    let arena = arena();
    let whole = arena.alloc_copy(b"0123456789").unwrap().share();
    let (head, tail) = whole.split_at(4).unwrap();
    let inner = tail.slice(1..=2).unwrap();
    assert_eq!((&head[..], &inner[..], inner.as_ptr()), (&b"0123"[..], &b"56"[..], whole[5..].as_ptr()));
    assert!(tail.slice(..7).is_none() && tail.split_at(7).is_none() && tail.slice(..=usize::MAX).is_none());
    let inner = inner.into_buffer().unwrap_err();
    drop((whole, head, tail));
    assert_eq!(inner.into_buffer().unwrap().len(), 10);
    assert_eq!(arena.stats().in_use.current, 0);
}

//! Each marked line must get exactly that error, and no other line any.

use rdma_heap::{Access, Arena, Attachment, Buffer, ExposedArena, ExposedBuffer, RegistrationCache, Sink};

pub fn free_under_a_segment(nic: &Attachment, data: Vec<u8>) {
    let source = nic.locate(&data).unwrap();
    drop(data); //~ E0505
    source.lkey();
}

pub fn grow_under_a_segment(nic: &Attachment, mut data: Vec<u8>) {
    let source = nic.locate(&data).unwrap();
    data.push(1); //~ E0502
    source.lkey();
}

pub fn detach_under_a_segment(nic: Attachment, data: &[u8]) {
    let source = nic.locate(data).unwrap();
    nic.detach().unwrap(); //~ E0505
    source.lkey();
}

pub fn read_under_a_sink(nic: &Attachment, buffer: &mut Buffer) {
    let sink = nic.locate_mut(buffer).unwrap();
    assert_eq!(buffer[0], 0); //~ E0502
    sink.lkey();
}

pub fn receive_into_a_source<'a>(nic: &'a Attachment, data: &'a [u8]) -> Sink<'a> {
    nic.locate(data).unwrap() //~ E0308
}

pub fn receive_twice_into_one_sink(sink: Sink<'_>) -> [Sink<'_>; 2] {
    [sink, sink] //~ E0382
}

pub fn send_what_is_not_plain_data(nic: &Attachment, names: &[String]) {
    _ = nic.locate(names); //~ E0277
}

pub fn expose_the_whole_heap(device: rdma_heap::Verbs) {
    _ = rdma_heap::attach_exposed(device, Access::REMOTE_WRITE); //~ E0133
}

pub fn show_uninitialised_bytes(buffer: &mut Buffer) {
    buffer.set_len(8); //~ E0133
}

pub fn forge_a_buffer() -> Buffer {
    Buffer::from_wr_id(1) //~ E0133
}

pub fn use_what_a_transfer_owns(buffer: Buffer) -> (u64, usize) {
    (buffer.into_wr_id(), buffer.len()) //~ E0382
}

pub fn write_a_shared_view(buffer: Buffer) {
    buffer.share()[0] = 1; //~ E0594
}

pub fn view_exposed_memory_as_a_slice(buffer: &ExposedBuffer) -> &[u8] {
    buffer //~ E0308
}

pub fn borrow_exposed_memory(buffer: &ExposedBuffer) -> &[u8] {
    buffer.as_slice() //~ E0133
}

pub fn get_a_plain_buffer_from_an_exposed_arena(nic: &Attachment) -> Arena {
    Arena::builder().expose(nic, Access::REMOTE_WRITE).build().unwrap() //~ E0308
}

pub fn put_a_collection_in_exposed_memory(arena: ExposedArena) {
    fn needs_an_allocator(_: impl allocator_api2::alloc::Allocator) {}
    needs_an_allocator(arena); //~ E0277
}

pub fn unmap_under_a_guard(cache: &RegistrationCache, data: Vec<u8>) {
    let guard = cache.register(&data).unwrap();
    drop(data); //~ E0505
    guard.source();
}

pub fn receive_into_a_static(cache: &RegistrationCache) {
    static GREETING: [u8; 5] = *b"hello";
    _ = cache.register_mut(&mut GREETING); //~ E0596
}

pub fn let_peers_read_a_borrowed_slice(cache: &RegistrationCache, data: &[u8]) {
    _ = cache.register_raw(data.as_ptr(), data.len(), Access::REMOTE_READ); //~ E0133
}

pub fn describe_what_peers_cannot_reach(nic: &Attachment, cache: &RegistrationCache, data: &mut [u8]) {
    nic.descriptor(data); //~ E0599
    nic.locate(data).unwrap().descriptor(); //~ E0599
    nic.locate_mut(data).unwrap().descriptor(); //~ E0599
    cache.register(data).unwrap().descriptor(); //~ E0599
}

pub fn get_a_plain_buffer_from_a_shared_arena() -> Arena {
    Arena::builder().limit(1 << 20).shared().build().unwrap() //~ E0308
}

pub fn borrow_what_another_process_can_write(view: &rdma_heap::ArenaView) -> &[u8] {
    view.slice(0, 8).unwrap() //~ E0133
}

pub fn receive_twice_into_part_of_a_sink(mut sink: Sink<'_>) {
    let part = sink.slice(..8).unwrap();
    sink.slice(..8); //~ E0499
    part.lkey();
}

// What a worker starts with: an arena's file as its standard input, and the offset of a buffer.
let owners = Arena::builder().limit(8 << 20).shared().build()?;
let held = owners.alloc_zeroed(2 * len)?;
let (offset, mut header) = (held.file_offset()?, [0u8; 16]);
unsafe extern "C" {
    safe fn dup2(from: i32, to: i32) -> i32;
}
assert_eq!(dup2(std::os::fd::AsRawFd::as_raw_fd(&owners.read_only_fd()?), 0), 0);

//! Reading `/proc` and `/sys` without allocating.

use std::ffi::CStr;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::fd::FromRawFd;

use super::{Errno, UnhookedVec};

/// Calls `each` with the lines of a file until it returns `Some`. Very long lines are cut short.
pub(crate) fn find_line<T>(path: &CStr, each: impl FnMut(&str) -> Option<T>) -> Option<T> {
    super::cancel::put_off(|| read_lines(path, each))
}

fn read_lines<T>(path: &CStr, mut each: impl FnMut(&str) -> Option<T>) -> Option<T> {
    // SAFETY: the path is terminated.
    let descriptor = unsafe { libc::open(path.as_ptr(), libc::O_RDONLY | libc::O_CLOEXEC) };
    if descriptor < 0 {
        return None;
    }
    // SAFETY: the descriptor has just been opened, so nothing else owns it.
    let mut file = unsafe { File::from_raw_fd(descriptor) };
    let (mut chunk, mut line, mut len) = ([0u8; 1024], [0u8; 512], 0);
    loop {
        let read = match file.read(&mut chunk) {
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            Err(_) | Ok(0) => return None,
            Ok(read) => read,
        };
        for &byte in chunk.iter().take(read) {
            if byte == b'\n' {
                let text = line.get(..len)?.utf8_chunks().next();
                len = 0;
                if let Some(found) = each(text.map_or("", |text| text.valid())) {
                    return Some(found);
                }
            } else if let Some(slot) = line.get_mut(len) {
                *slot = byte;
                len += 1;
            }
        }
    }
}

/// Reads a whole file, by system calls that no other library hooks, so a lock may be held.
pub(crate) fn read_unhooked(path: &CStr) -> Result<UnhookedVec<u8>, Errno> {
    let (folder, flags) = (libc::AT_FDCWD as i64, (libc::O_RDONLY | libc::O_CLOEXEC) as i64);
    // SAFETY: the path is terminated.
    let descriptor = unsafe { libc::syscall(libc::SYS_openat, folder, path.as_ptr(), flags) };
    Errno::check(descriptor)?;
    let text = read_to_end(descriptor);
    // SAFETY: the descriptor was opened above, and nothing else has it.
    unsafe { libc::syscall(libc::SYS_close, descriptor) };
    text
}

fn read_to_end(descriptor: i64) -> Result<UnhookedVec<u8>, Errno> {
    let (mut text, mut chunk) = (UnhookedVec::new(), [0u8; 1024]);
    loop {
        // SAFETY: the buffer is as long as we say.
        let read = unsafe { libc::syscall(libc::SYS_read, descriptor, chunk.as_mut_ptr(), chunk.len()) };
        Errno::check(read)?;
        match chunk.get(..read as usize) {
            None | Some([]) => return Ok(text),
            Some(bytes) => text.append(bytes)?,
        }
    }
}

/// Reads a file that holds one number.
pub(crate) fn number(path: &CStr) -> Option<usize> {
    find_line(path, |line| line.trim().parse().ok())
}

/// The bytes in a line such as `VmPin:   2048 kB`, if it starts with `label`.
pub(crate) fn kilobytes(line: &str, label: &str) -> Option<usize> {
    line.strip_prefix(label)?.trim().strip_suffix(" kB")?.parse::<usize>().ok()?.checked_mul(1024)
}

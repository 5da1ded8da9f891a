//! Making the real kernel refuse a system call.

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};

/// Has seccomp answer a system call with `errno`, here and in threads started from here. With a
/// `request`, only the calls whose second argument it is.
pub fn fail_on_this_thread(call: libc::c_long, request: Option<u32>, errno: i32) {
    filter(call, request, libc::SECCOMP_RET_ERRNO | errno as u32, libc::SECCOMP_RET_ALLOW);
}

/// Answers the calls that match with `matching`, and the rest with `others`.
pub(crate) fn filter(call: libc::c_long, request: Option<u32>, matching: u32, others: u32) {
    let step = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    let load = |offset: usize| step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0);
    let unless_equal_skip = |value, skip| step(BPF_JMP | BPF_JEQ | BPF_K, value, skip);
    let second_argument =
        std::mem::offset_of!(libc::seccomp_data, args) + 8 + 4 * usize::from(cfg!(target_endian = "big"));
    let mut program = [
        load(0),
        unless_equal_skip(call as u32, 3),
        load(second_argument),
        unless_equal_skip(request.unwrap_or(0), request.is_some().into()),
        step(BPF_RET | BPF_K, matching, 0),
        step(BPF_RET | BPF_K, others, 0),
    ];
    let filter = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    // SAFETY: the kernel copies the program.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER as usize, &filter), 0);
    }
}

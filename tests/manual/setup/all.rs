let (mut data, len) = (vec![7u8; 1 << 20], 4096usize);
let rights = Access::REMOTE_READ | Access::REMOTE_WRITE;

let send_to_peer = |descriptor: Descriptor| assert_eq!(descriptor.length, 4096);
let wait_until_the_peer_has_written = || ();

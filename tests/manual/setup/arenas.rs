let domain = rdma_heap::ibverbs::Domain::new(ibverbs::devices()?.get(0).ok_or("no device")?.open()?)?;
let mailboxes = Arena::builder().expose(&nic, rights).build()?;
let mailbox = mailboxes.alloc_zeroed(4096)?;

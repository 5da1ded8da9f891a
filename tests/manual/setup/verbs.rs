let cache = RegistrationCache::new(&nic)?;
let devices = ibverbs::devices()?;
let (device, gid, message, wr_id) = (devices.get(0).ok_or("no device")?, 1, vec![7u8; 64], 0);
let far = device.open()?;
let (far_domain, far_queue) = (far.alloc_pd()?, far.create_cq(16, 0)?);
let far_pair = far_domain.create_qp(&far_queue, &far_queue, IBV_QPT_RC).set_gid_index(gid).build()?;
let peer = far_pair.endpoint();

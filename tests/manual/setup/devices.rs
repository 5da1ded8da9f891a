let owner = stand_ins::fabric::Side::open("tcp", "127.0.0.1", 0);
let ([domain, info, endpoint], endpoint_owner, fd) = (owner.raw(), owner.clone(), 0);

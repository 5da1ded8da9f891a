let nic = attach(Verbs::open_best()?)?;

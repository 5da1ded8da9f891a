let value = &mut data;

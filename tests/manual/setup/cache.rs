let (foreign, mmap) = ([7u8; 64], memmap2::MmapMut::map_anon(1 << 20)?);

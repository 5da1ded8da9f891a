//! Batches that threads spill into a shard and take from it, while a round of maintenance empties it.

use std::rc::Rc;

use loom::thread::spawn;

use crate::pool::{Class, Pool, new_shard};
use crate::shard::Shard;

/// As `Shards::give_batch`. Only one of two batches fits at a time.
fn spill(shard: &Shard, pool: &Pool, batch: [usize; 3]) {
    // SAFETY: blocks are only numbers here, and the shard is emptied before the pool goes.
    unsafe {
        if !shard
            .try_lock()
            .is_some_and(|mut shard| shard.open(pool, || true) && shard.keep_batch(Class, &batch))
        {
            pool.give_blocks(Class, &batch);
        }
    }
}

#[test]
fn no_block_is_lost_or_handed_out_twice() {
    crate::bounded(2, || {
        let pool = Rc::new(Pool::with(&[]));
        let shard: Rc<Box<Shard>> = Rc::new(new_shard(&pool));
        let (spilling, taking, their_pool) = (shard.clone(), shard.clone(), pool.clone());
        let spiller = spawn(move || spill(&spilling, &their_pool, [1, 2, 3]));
        let taker = spawn(move || {
            let mut out = [0; 2];
            let shard =
                Some(&taking).filter(|shard| shard.len(Class) != 0).and_then(|shard| shard.try_lock());
            let taken = shard.map_or(0, |mut shard| shard.take_batch(Class, &mut out));
            out[..taken].to_vec()
        });
        spill(&shard, &pool, [4, 5, 6]);
        shard.lock().empty();
        spiller.join().unwrap();
        let mut seen = taker.join().unwrap();
        shard.lock().empty();
        seen.extend(pool.free.lock().iter());
        seen.sort();
        assert_eq!(seen, [1, 2, 3, 4, 5, 6]);
    });
}

//! A shard cuts a block across the boundary of two grains, while a registration is made to end there.

use std::rc::Rc;

use loom::thread::spawn;

use crate::edge::Edge;

#[test]
fn a_block_that_may_stay_is_seen_by_whoever_fences_it() {
    loom::model(|| {
        let edge = Rc::new(Edge::default());
        let theirs = edge.clone();
        let shard = spawn(move || {
            let stays = theirs.try_straddle(&(500..520));
            if !stays {
                theirs.clear();
            }
            stays
        });
        edge.add_fence(1);
        let seen = edge.straddler();
        assert!(!shard.join().unwrap() || seen == Some(500..520), "a key would cover half a block");
    });
}

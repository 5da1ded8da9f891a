//! The depot, whose counts are read without its locks.

use std::rc::Rc;

use loom::thread::spawn;

use crate::depot::Depot;
use crate::os::fork::Phase;
use crate::pool::Class;

#[test]
fn no_block_is_lost_or_handed_out_twice() {
    crate::bounded(4, || {
        let depot = Rc::new(Depot::new(2).unwrap());
        depot.around_fork(Phase);
        assert_eq!(depot.take(0, Class, &mut [0]), 0);
        let [putting, taking] = [depot.clone(), depot.clone()];
        // Only one of the two batches fits at a time.
        let refused = |depot: &Depot, batch: [usize; 3]| {
            if depot.put(0, Class, &batch) { vec![] } else { batch.to_vec() }
        };
        let putter = spawn(move || refused(&putting, [1, 2, 3]));
        let taker = spawn(move || {
            let mut out = [0; 2];
            let taken = taking.take(1, Class, &mut out);
            out[..taken].to_vec()
        });
        let mut seen = refused(&depot, [4, 5, 6]);
        depot.drain(|_, blocks| seen.extend(blocks));
        seen.extend(putter.join().unwrap().into_iter().chain(taker.join().unwrap()));
        depot.drain(|_, blocks| seen.extend(blocks));
        seen.sort();
        assert_eq!(seen, [1, 2, 3, 4, 5, 6]);
    });
}

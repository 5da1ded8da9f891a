//! Running a test under the profiler, and reading its files as `pprof` does.

use std::fs;
use std::path::{Path, PathBuf};

use rdma_heap_test_support::{Fresh, alone, is_fresh};

unsafe extern "C" {
    fn _Unwind_FindEnclosingFunction(address: usize) -> usize;
}

/// A folder of the calling test's own, which does not exist yet. The test's second process gets the same path.
pub fn folder() -> PathBuf {
    let name = format!("watch-{}", std::thread::current().name().unwrap().replace(':', "-"));
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    if !is_fresh() {
        _ = fs::remove_dir_all(&folder);
    }
    folder
}

pub fn profiled() -> Fresh {
    alone().with_defaults().set("PROFILE", folder())
}

pub fn names_in(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        fs::read_dir(folder).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// The folder's files that end in this way.
pub fn files_in(folder: &Path, ending: &str) -> Vec<PathBuf> {
    names_in(folder).iter().filter(|name| name.ends_with(ending)).map(|name| folder.join(name)).collect()
}

/// The profiles at the peak and at exit. `None` in the process that runs `body`.
pub fn profiles_of(run: impl FnOnce(Fresh) -> Fresh, body: impl FnOnce()) -> Option<[Profile; 2]> {
    let folder = folder();
    assert_eq!(run(profiled()).run(body)?, "");
    let [exit, peak, _timeline] = &names_in(&folder)[..] else { panic!("{:?}", names_in(&folder)) };
    Some([peak, exit].map(|name| Profile::read(&folder.join(name))))
}

/// For each line, its estimate in bytes, and its return addresses as they would be in this process.
pub struct Profile(pub Vec<(f64, Vec<usize>)>);

fn counts(text: &str) -> [usize; 4] {
    let numbers = text.split([':', '[', ']']).map(str::trim).filter(|it| !it.is_empty());
    numbers.map(|it| it.parse().unwrap()).collect::<Vec<_>>().try_into().unwrap()
}

fn program_base(maps: &str) -> usize {
    let program = std::env::current_exe().unwrap();
    let line = maps.lines().find(|line| line.ends_with(program.to_str().unwrap())).unwrap();
    usize::from_str_radix(line.split('-').next().unwrap(), 16).unwrap()
}

impl Profile {
    pub fn read(path: &Path) -> Self {
        let text = fs::read_to_string(path).unwrap();
        let (samples, maps) = text.split_once("\n\nMAPPED_LIBRARIES:\n").unwrap();
        let shift =
            program_base(&fs::read_to_string("/proc/self/maps").unwrap()).wrapping_sub(program_base(maps));
        let mut lines = samples.lines();
        let header = lines.next().unwrap().strip_prefix("heap profile: ").unwrap();
        let (total, rate) = header.split_once(" @ heap_v2/").unwrap();
        let (rate, mut sum) = (rate.parse::<f64>().unwrap(), [0; 4]);
        let row = |line: &str| {
            let (numbers, frames) = line.split_once(" @ ").unwrap();
            let numbers @ [blocks, bytes, ..] = counts(numbers);
            sum = std::array::from_fn(|index| sum[index] + numbers[index]);
            let chance = 1.0 - (-(bytes as f64) / blocks as f64 / rate).exp();
            let address = |it: &str| usize::from_str_radix(&it[2..], 16).unwrap().wrapping_add(shift);
            let scale = if blocks == 0 || rate == 1.0 { 1.0 } else { 1.0 / chance };
            (bytes as f64 * scale, frames.split(' ').map(address).collect())
        };
        let rows = lines.map(row).collect();
        assert_eq!(sum, counts(total));
        Self(rows)
    }

    /// The bytes of the stacks that have `function` among their first `depth` frames.
    pub fn within(&self, depth: usize, function: *const ()) -> f64 {
        // SAFETY: the unwinder looks the address up, and does not follow it.
        let is_in = |frame: &usize| unsafe { _Unwind_FindEnclosingFunction(*frame) } == function.addr();
        self.0.iter().filter(|row| row.1.iter().take(depth).any(is_in)).map(|row| row.0).sum()
    }

    pub fn under(&self, function: *const ()) -> f64 {
        self.within(usize::MAX, function)
    }

    /// Checks the estimate for each function against the truth. Tests take enough samples for 10% to be five
    /// standard deviations or more.
    #[track_caller]
    pub fn assert_split(&self, truth: &[(*const (), usize)]) {
        for (index, &(function, bytes)) in truth.iter().enumerate() {
            let (estimate, bytes) = (self.under(function), bytes as f64);
            println!(
                "function {index}: {estimate:.0} for {bytes}, {:+.1}%",
                100.0 * (estimate - bytes) / bytes.max(1.0)
            );
            assert!((estimate - bytes).abs() <= bytes / 10.0, "function {index}: {estimate} for {bytes}");
        }
    }
}

/// Runs `work` in a frame that is told from others by `N`.
#[inline(never)]
pub fn site<const N: usize>(work: &mut dyn FnMut()) {
    work();
    std::hint::black_box(N);
}

pub fn at<const N: usize>() -> *const () {
    site::<N> as *const ()
}

/// A block that is never touched, and is freed only if it is dropped.
pub fn block(size: usize) -> Vec<u8> {
    std::hint::black_box(Vec::with_capacity(size))
}

pub fn leak(size: usize, total: usize) {
    (0..total / size).for_each(|_| std::mem::forget(block(size)));
}

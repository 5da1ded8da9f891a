//! The stacks of many processes, each kept once, and their names.
//!
//! Every process has its libraries at other addresses, so a frame is kept as a file and an offset in it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::SystemTime;

use super::folder::{Name, read_each};
use super::format;
use super::library::{Call, Library};
use super::names::{DELETED, file_name, is_allocator, is_standard, printable};

/// A function with no more bytes of code than this does little but make one call.
const SMALL_FUNCTION: u64 = 256;

/// One profile.
pub(super) struct Process {
    pub file: PathBuf,
    /// `None` for a file that the user named.
    pub name: Option<Name>,
    pub rank: Option<u32>,
    pub pid: Option<u32>,
    pub written: SystemTime,
    /// The name of the executable.
    pub program: String,
    pub stack_end: Option<u64>,
    pub rate: u64,
    pub held: Vec<Held>,
}

/// What one stack holds in one process.
pub(super) struct Held {
    /// The key of the stack in `Named`.
    pub stack: usize,
    pub bytes: u64,
    pub variance: f64,
    pub samples: u64,
}

impl Process {
    pub fn bytes(&self) -> u64 {
        self.held.iter().map(|held| held.bytes).sum()
    }
}

/// A call instruction: the index of its file and its offset there. Code that is in no file has an empty path.
type Place = (usize, u64);

#[derive(Default)]
pub(super) struct Stacks {
    files: HashMap<PathBuf, usize>,
    stacks: HashMap<Vec<Place>, usize>,
}

pub(super) struct Frame {
    /// The name, or else the library and an address in it.
    pub function: String,
    pub is_named: bool,
    pub library: String,
    pub source: Option<String>,
    /// Whether it allocates only on its caller's behalf.
    pub is_passed_over: bool,
    pub is_small: bool,
}

/// The libraries that have been opened, which is slow, by their paths and dates.
pub(super) type Shelf = HashMap<(PathBuf, Option<SystemTime>), Result<Library, String>>;

/// The index of the frame that a stack is counted under. A stripped library names only its entry points, and the one
/// that was called says more than an address does.
pub(super) fn holder(frames: &[Rc<Frame>]) -> usize {
    let mut same_library = frames.iter().take_while(|frame| frame.library == frames[0].library);
    same_library.position(|frame| frame.is_named).unwrap_or(0)
}

/// The frames of each stack, innermost first, from the one that asked for the memory. None is empty.
pub(super) type Named = HashMap<usize, Vec<Rc<Frame>>>;

impl Stacks {
    /// Reads profiles, and adds their stacks to those that are kept. Also returns why each of the others was not read.
    pub fn read_all(&mut self, files: &[PathBuf]) -> (Vec<Process>, Vec<String>) {
        const AT_ONCE: usize = 63;
        let (mut processes, mut failures) = (Vec::new(), Vec::new());
        for batch in files.chunks(AT_ONCE) {
            for (file, read) in batch.iter().zip(read_each(batch, |file| format::read(file))) {
                match read {
                    Ok((profile, written)) => processes.push(self.add(file, &profile, written)),
                    Err(failure) => failures.push(failure),
                }
            }
        }
        (processes, failures)
    }

    fn add(&mut self, file: &Path, profile: &format::Profile, written: SystemTime) -> Process {
        let (mut held, mut files) = (Vec::new(), vec![None; profile.mappings.len()]);
        for stack in &profile.stacks {
            // A return address is just past its call, and so may be in the next line or the next function.
            // The profiler writes the address 1 for a stack that it could not follow.
            let calls = stack.addresses.iter().filter(|&&address| address > 1).map(|address| address - 1);
            let place = |call| match profile.mapping_at(call).map(|index| (index, &profile.mappings[index])) {
                Some((index, mapping)) if files[index].is_some() || mapping.path.is_absolute() => {
                    let file = *files[index].get_or_insert_with(|| self.index_of(&mapping.path));
                    (file, mapping.offset.wrapping_add(call - mapping.start))
                }
                _ => (self.index_of(Path::new("")), call),
            };
            let (places, next) = (calls.map(place).collect(), self.stacks.len());
            let index = *self.stacks.entry(places).or_insert(next);
            let &format::Stack { bytes, variance, samples, .. } = stack;
            held.push(Held { stack: index, bytes, variance, samples });
        }
        let program = file_name(profile.program().unwrap_or(Path::new("")));
        let (name, stack_end, rate) =
            (Name::of(file).map(|(name, _)| name), profile.stack_end(), profile.rate);
        let (rank, pid) = (name.as_ref().and_then(|name| name.rank), name.as_ref().map(|name| name.pid));
        Process { file: file.into(), name, rank, pid, written, program, stack_end, rate, held }
    }

    fn index_of(&mut self, path: &Path) -> usize {
        let next = self.files.len();
        *self.files.entry(path.into()).or_insert(next)
    }

    /// Names the stacks of these processes, and makes a note of each file that gives no names.
    pub fn name(self, processes: &[Process], shelf: &mut Shelf, notes: &mut Vec<String>) -> Named {
        let stacks: HashMap<_, _> = self.stacks.into_iter().map(|(places, index)| (index, places)).collect();
        let mut oldest_first: Vec<_> = processes.iter().collect();
        oldest_first.sort_by_key(|process| process.written);
        // For each file, the time of the oldest profile that refers to it, and the offsets.
        let mut wanted = BTreeMap::<usize, (SystemTime, BTreeSet<u64>)>::new();
        let mut used = BTreeSet::new();
        for process in oldest_first {
            for held in &process.held {
                let is_new = used.insert(held.stack);
                if !is_new {
                    continue;
                }
                for &(file, offset) in &stacks[&held.stack] {
                    wanted.entry(file).or_insert((process.written, BTreeSet::new())).1.insert(offset);
                }
            }
        }

        let mut frames = HashMap::new();
        for (path, file) in BTreeMap::from_iter(self.files) {
            let Some((written, offsets)) = wanted.get(&file) else { continue };
            let mut library = None;
            if path.is_absolute() {
                match open(shelf, &path, *written, offsets) {
                    Ok(opened) => library = Some(opened),
                    Err(why) => notes.push(format!("{} gives no names, since {why}.", printable(&path))),
                }
            }
            frames.extend(offsets.iter().map(|&at| ((file, at), frames_at(&path, library, at))));
        }
        let named = |index| from_the_holder(stacks[&index].iter().flat_map(|place| &frames[place]));
        used.into_iter().map(|index| (index, named(index))).collect()
    }
}

/// Opens a library for its names, or says why it gives none.
///
/// The format does not say which build of a library was mapped, so any sign of another one counts.
fn open<'a>(
    shelf: &'a mut Shelf,
    path: &Path,
    written: SystemTime,
    offsets: &BTreeSet<u64>,
) -> Result<&'a Library, String> {
    if path.as_os_str().as_bytes().ends_with(DELETED.as_bytes()) {
        return Err("it was removed or replaced while the program ran".into());
    }
    let why = |error: std::io::Error| match error.kind() {
        ErrorKind::NotFound => "it has gone. Run this command where the program ran".into(),
        _ => format!("it cannot be read: {error}"),
    };
    let changed = fs::metadata(path).and_then(|metadata| metadata.modified()).ok();
    let library =
        shelf.entry((path.into(), changed)).or_insert_with(|| Library::open(path).map_err(why)).as_ref()?;
    if changed > Some(written) {
        return Err("it is newer than the profile. If it is the same build, touch the profiles".into());
    }
    if offsets.iter().any(|&offset| library.address(offset).is_none()) {
        return Err("it is not the build that ran".into());
    }
    Ok(library)
}

/// The frames at an offset in a file, innermost first. Inlining makes more than one.
fn frames_at(path: &Path, library: Option<&Library>, offset: u64) -> Vec<Rc<Frame>> {
    let address = library.and_then(|library| library.address(offset)).unwrap_or(offset);
    let calls = library.map_or_else(|| vec![Call::default()], |library| library.calls(address));
    let library = file_name(path);
    let (mut frames, mut in_allocator) = (Vec::new(), false);
    for Call { function, source, length } in calls.into_iter().rev() {
        let name = function.as_deref().unwrap_or_default();
        in_allocator |= is_allocator(name, &library);
        frames.push(Rc::new(Frame {
            is_passed_over: in_allocator || is_standard(name, source.as_deref()),
            is_small: length.is_some_and(|length| length <= SMALL_FUNCTION),
            is_named: function.is_some(),
            function: function.unwrap_or_else(|| format!("{library}+{address:#x}")),
            library: library.clone(),
            source,
        }));
    }
    frames.reverse();
    frames
}

/// Leaves off the leading frames that allocate for their caller. If all do, the outermost stays.
fn from_the_holder<'a>(frames: impl Iterator<Item = &'a Rc<Frame>>) -> Vec<Rc<Frame>> {
    let mut frames: Vec<_> = frames.cloned().collect();
    if frames.is_empty() {
        let (function, library) = ("(no stack)".into(), "unknown".into());
        return vec![Rc::new(Frame {
            function,
            is_named: true,
            library,
            source: None,
            is_passed_over: false,
            is_small: false,
        })];
    }
    let holder = frames.iter().position(|frame| !frame.is_passed_over).unwrap_or(frames.len() - 1);
    frames.drain(..holder);
    // Further out, one call into the standard library or the heap's can be dozens of frames. The first stands for all.
    let runs = frames.chunk_by(|inner, outer| inner.is_passed_over && outer.is_passed_over);
    runs.filter_map(<[_]>::last).cloned().collect()
}

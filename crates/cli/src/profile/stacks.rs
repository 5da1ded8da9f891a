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

use super::format;
use super::library::{Call, Library};
use super::names::{is_allocator, is_standard, printable};

/// What the kernel puts after the path of a mapped file that was removed or replaced.
const DELETED: &str = " (deleted)";

/// One profile.
pub(super) struct Process {
    pub file: PathBuf,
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
    is_passed_over: bool,
}

/// The frames of each stack, innermost first, from the one that asked for the memory. None is empty.
pub(super) type Named = HashMap<usize, Vec<Rc<Frame>>>;

impl Stacks {
    /// Reads a profile, and adds its stacks to those that are kept.
    pub fn read(&mut self, file: &Path, rank: Option<u32>, pid: Option<u32>) -> Result<Process, String> {
        let profile = format::read(file)?;
        let written = fs::metadata(file).and_then(|metadata| metadata.modified());
        let written = written.map_err(|error| format!("cannot read {}: {error}", printable(file)))?;
        let mut held = Vec::new();
        for stack in &profile.stacks {
            // A return address is just past its call, and so may be in the next line or the next function.
            // The profiler writes the address 1 for a stack that it could not follow.
            let calls = stack.addresses.iter().filter(|&&address| address > 1).map(|address| address - 1);
            let places = calls.map(|call| self.place(&profile, call)).collect();
            let next = self.stacks.len();
            let index = *self.stacks.entry(places).or_insert(next);
            let &format::Stack { bytes, variance, samples, .. } = stack;
            held.push(Held { stack: index, bytes, variance, samples });
        }
        let program = file_name(profile.program().unwrap_or(Path::new("")));
        let (stack_end, rate) = (profile.stack_end(), profile.rate);
        Ok(Process { file: file.into(), rank, pid, written, program, stack_end, rate, held })
    }

    fn place(&mut self, profile: &format::Profile, address: u64) -> Place {
        let (path, offset) = match profile.mapping_at(address).filter(|mapping| mapping.path.is_absolute()) {
            Some(mapping) => (&*mapping.path, mapping.offset.wrapping_add(address - mapping.start)),
            None => (Path::new(""), address),
        };
        if !self.files.contains_key(path) {
            self.files.insert(path.into(), self.files.len());
        }
        (self.files[path], offset)
    }

    /// Names the stacks of these processes, and makes a note of each file that gives no names.
    pub fn name(self, processes: &[Process], notes: &mut Vec<String>) -> Named {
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
                match open(&path, *written, offsets) {
                    Ok(opened) => library = Some(opened),
                    Err(why) => notes.push(format!("{} gives no names, since {why}.", printable(&path))),
                }
            }
            frames.extend(offsets.iter().map(|&at| ((file, at), frames_at(&path, library.as_ref(), at))));
        }
        let named = |index| from_the_holder(stacks[&index].iter().flat_map(|place| &frames[place]));
        used.into_iter().map(|index| (index, named(index))).collect()
    }
}

/// Opens a library for its names, or says why it gives none.
///
/// The format does not say which build of a library was mapped, so any sign of another one counts.
fn open(path: &Path, written: SystemTime, offsets: &BTreeSet<u64>) -> Result<Library, String> {
    if path.as_os_str().as_bytes().ends_with(DELETED.as_bytes()) {
        return Err("it was removed or replaced while the program ran".into());
    }
    let library = Library::open(path).map_err(|error| match error.kind() {
        ErrorKind::NotFound => "it has gone. Run this command where the program ran".into(),
        _ => format!("it cannot be read: {error}"),
    })?;
    if fs::metadata(path).and_then(|metadata| metadata.modified()).is_ok_and(|changed| changed > written) {
        return Err("it is newer than the profile. If it is the same build, touch the profiles".into());
    }
    if offsets.iter().any(|&offset| library.address(offset).is_none()) {
        return Err("it is not the build that ran".into());
    }
    Ok(library)
}

fn file_name(path: &Path) -> String {
    path.file_name().map_or("unknown".into(), |name| printable(name).trim_end_matches(DELETED).into())
}

/// The frames at an offset in a file, innermost first. Inlining makes more than one.
fn frames_at(path: &Path, library: Option<&Library>, offset: u64) -> Vec<Rc<Frame>> {
    let address = library.and_then(|library| library.address(offset)).unwrap_or(offset);
    let calls = library.map_or_else(|| vec![Call::default()], |library| library.calls(address));
    let library = file_name(path);
    let (mut frames, mut in_allocator) = (Vec::new(), false);
    for Call { function, source } in calls.into_iter().rev() {
        let name = function.as_deref().unwrap_or_default();
        in_allocator |= is_allocator(name, &library);
        frames.push(Rc::new(Frame {
            is_passed_over: in_allocator || is_standard(name, source.as_deref()),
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
        })];
    }
    let holder = frames.iter().position(|frame| !frame.is_passed_over).unwrap_or(frames.len() - 1);
    frames.drain(..holder);
    // Further out, one call into the standard library or the heap's can be dozens of frames. The first stands for all.
    let runs = frames.chunk_by(|inner, outer| inner.is_passed_over && outer.is_passed_over);
    runs.filter_map(<[_]>::last).cloned().collect()
}

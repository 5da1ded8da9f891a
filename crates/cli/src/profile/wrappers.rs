//! Seeing through a program's own wrappers of `malloc`, to the function that wanted the memory.
//!
//! A name that says *what* is allocated, as `allocate_grid` does, is an answer. One that says only *how*, as
//! `PetscMallocAlign` does, is not.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use glob::Pattern;

use super::stacks::{Frame, Named, Process, holder};
use super::words::some_of;

/// Words that say nothing about what the memory is for.
const PLAIN_WORDS: &str = "a abort align aligned allocation array base block buf buffer byte bytes char check checked \
    chunk clear complex cpu d debug default die do double ex exit fail float from heap helper host impl in inner int \
    internal mem memory my n nofail nothrow or private ptr raw real safe size sized tracked try util utils vec wrap \
    wrapper x z zero zeroed";

/// Verbs that make a wrapper's name together with a word for memory, as in `Memory::create`.
const VERBS: [&str; 8] = ["acquire", "create", "get", "grow", "new", "obtain", "reserve", "resize"];

/// Wrappers of wrappers go no deeper, and a function that calls itself would never end.
const MOST_LAYERS: usize = 16;

/// Flags that overrule the guess.
#[derive(clap::Args)]
pub(super) struct Overrides {
    /// Count what this function or library holds for its caller; * is a wildcard
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    skip: Vec<Pattern>,

    /// Do not take this function for a wrapper of malloc; * is a wildcard
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    keep: Vec<Pattern>,
}

#[derive(Debug, PartialEq, PartialOrd)]
enum Likeness {
    None,
    /// Such as `pool_alloc`, which might be `matrix_alloc`.
    Some,
    Certain,
}

/// The words of a name in lower case, without its template arguments.
fn words(name: &str) -> Vec<String> {
    let (mut spaced, mut depth, mut previous) = (String::new(), 0, ' ');
    for character in name.chars() {
        depth += i32::from(character == '<') - i32::from(character == '>');
        if character.is_uppercase() && previous.is_lowercase() {
            spaced.push(' ');
        }
        spaced.push(if depth <= 0 && character.is_alphabetic() {
            character.to_ascii_lowercase()
        } else {
            ' '
        });
        previous = character;
    }
    spaced.split_whitespace().map(String::from).collect()
}

fn likeness(name: &str) -> Likeness {
    let words = words(name);
    let is_plain = |word: &String| PLAIN_WORDS.split(' ').any(|plain| plain == word);
    let has_memory = words.iter().any(|word| ["mem", "memory", "bytes"].contains(&&**word));
    let Some(last) = words.iter().rposition(|word| !is_plain(word)) else { return Likeness::None };
    let word = &*words[last];
    if word.ends_with("prealloc") {
        Likeness::None
    } else if ["malloc", "calloc", "realloc", "zalloc", "memalign", "strdup"]
        .iter()
        .any(|end| word.ends_with(end))
    {
        Likeness::Certain
    } else if word.ends_with("alloc") || word == "allocate" || has_memory && VERBS.contains(&word) {
        if words[..last].iter().all(is_plain) { Likeness::Certain } else { Likeness::Some }
    } else {
        Likeness::None
    }
}

fn matches(pattern: &Pattern, frame: &Frame) -> bool {
    pattern.matches(&frame.function) || pattern.matches(&frame.library)
}

/// The stacks that are counted under one function.
#[derive(Default)]
struct Use<'a> {
    stacks: Vec<usize>,
    callers: BTreeSet<&'a str>,
    bytes: f64,
}

impl Overrides {
    fn is_wrapper(&self, frame: &Frame, used: &Use, total: f64) -> bool {
        if self.skip.iter().any(|pattern| matches(pattern, frame)) {
            return true;
        }
        if !frame.is_named || self.keep.iter().any(|pattern| matches(pattern, frame)) {
            return false;
        }
        let is_layer = || used.callers.iter().all(|caller| likeness(caller) != Likeness::None);
        match likeness(&frame.function) {
            Likeness::Certain => true,
            Likeness::Some => used.callers.len() > 1 || is_layer(),
            // Whatever it is called, a few lines that hold nearly everything for many callers explain nothing.
            Likeness::None => frame.is_small && used.callers.len() > 2 && used.bytes > 0.8 * total,
        }
    }

    /// Takes the wrappers off the inner end of each stack, and makes a note of which they were.
    pub fn see_through(&self, named: &mut Named, processes: &[Process], notes: &mut Vec<String>) {
        let mut bytes = HashMap::<_, f64>::new();
        for held in processes.iter().flat_map(|process| &process.held) {
            *bytes.entry(held.stack).or_default() += held.bytes as f64;
        }
        let (total, mut seen) = (bytes.values().sum(), Vec::new());
        let caller = |frames: &[std::rc::Rc<Frame>]| {
            (holder(frames) + 1..frames.len()).find(|&at| !frames[at].is_passed_over)
        };
        for _ in 0..MOST_LAYERS {
            let mut uses = BTreeMap::<_, (&Frame, Use)>::new();
            for (&stack, frames) in named.iter() {
                let (frame, Some(caller)) = (&frames[holder(frames)], caller(frames)) else { continue };
                let (_, used) =
                    uses.entry((&frame.function, &frame.library)).or_insert((frame, Use::default()));
                used.stacks.push(stack);
                used.callers.insert(&frames[caller].function);
                used.bytes += bytes[&stack];
            }
            let mut wrapped = Vec::new();
            for (frame, used) in
                uses.into_values().filter(|(frame, used)| self.is_wrapper(frame, used, total))
            {
                seen.push((frame.function.clone(), frame.library.clone(), used.bytes));
                wrapped.extend(used.stacks);
            }
            if wrapped.is_empty() {
                break;
            }
            for stack in wrapped {
                named.entry(stack).and_modify(|frames| drop(frames.drain(..caller(frames).unwrap_or(0))));
            }
        }
        let of_note = Vec::from_iter(seen.iter().filter(|it| it.2 >= total / 100.0).map(|it| &it.0));
        if !of_note.is_empty() {
            notes.push(format!("Counted for their callers: {}. See --keep and --skip.", some_of(of_note)));
        }
        let is_used =
            |pattern: &&Pattern| seen.iter().any(|it| pattern.matches(&it.0) || pattern.matches(&it.1));
        for pattern in self.skip.iter().filter(|pattern| !is_used(pattern)) {
            notes.push(format!(
                "--skip {:?} matches no function or library that holds memory.",
                pattern.as_str()
            ));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_says_what_is_allocated_is_no_wrappers() {
        let certain = "PetscMallocAlign PetscMallocA hypre_CAlloc g_malloc0_n gmx::save_calloc sqlite3MemMalloc \
            Eigen::internal::aligned_malloc LAMMPS_NS::Memory::smalloc safe_alloc get_memory xmalloc_or_die";
        let some = "pool_alloc amrex::Arena::alloc c10::alloc_cpu LAMMPS_NS::Memory::create<Atom> __util_MOD_allocate_real";
        let none = "allocate_grid malloc_grid MatSeqAIJSetPreallocation_SeqAIJ MatPrealloc main new get_row Grid::create memory";
        for (names, expected) in
            [(certain, Likeness::Certain), (some, Likeness::Some), (none, Likeness::None)]
        {
            names.split(' ').for_each(|name| assert_eq!(likeness(name), expected, "{name}"));
        }
    }
}

//! Real libraries at their usual work. An operation is the whole program, input aside.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::hint::black_box;

use crate::{Random, Sample, time};

fn word(random: &mut Random) -> String {
    (0..random.between(2, 6)).map(|_| char::from(b'a' + random.below(26) as u8)).collect()
}

/// Parses 10 MB of records into `serde_json::Value`s and prints them again, three times.
pub(crate) fn json() -> Sample {
    let (mut random, mut text) = (Random(5), String::from("[null"));
    while text.len() < 10_000_000 {
        let tags: Vec<_> = (0..random.below(8)).map(|_| word(&mut random)).collect();
        let (name, city, id) = (word(&mut random), word(&mut random), random.below(1 << 30));
        write!(
            text,
            r#",{{"id":{id},"name":"{name}","tags":{tags:?},"at":{{"city":"{city}","xy":[1.5,{id}]}}}}"#
        )
        .unwrap();
    }
    text.push(']');
    time(1, || {
        for _ in 0..3 {
            black_box(serde_json::from_str::<serde_json::Value>(&text).unwrap().to_string());
        }
    })
}

/// Parses this crate's source with `syn`, keeping every tree until the end, three times.
pub(crate) fn syn() -> Sample {
    let (mut folders, mut sources) =
        (vec![concat!(env!("CARGO_MANIFEST_DIR"), "/../src").into()], Vec::new());
    while let Some(folder) = folders.pop() {
        for path in
            std::fs::read_dir::<std::path::PathBuf>(folder).unwrap().map(|entry| entry.unwrap().path())
        {
            match path.extension() {
                Some(extension) if extension == "rs" => sources.push(std::fs::read_to_string(path).unwrap()),
                Some(_) => {}
                None => folders.push(path),
            }
        }
    }
    time(1, || {
        for _ in 0..3 {
            black_box(Vec::from_iter(sources.iter().map(|source| ::syn::parse_file(source).unwrap())));
        }
    })
}

/// Builds an index of strings in an ordered map, with removals, then clones it and drops both.
pub(crate) fn maps() -> Sample {
    let mut random = Random(6);
    time(1, || {
        let mut index: BTreeMap<String, Vec<String>> = BTreeMap::new();
        for step in 0..400_000 {
            let key = format!("user/{}", random.below(150_000));
            if step % 5 == 4 {
                index.remove(&key);
            } else {
                index.entry(key).or_default().push(word(&mut random));
            }
        }
        black_box(index.clone());
    })
}

//! Real libraries at their usual work. An operation is the whole program, input aside.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Write;
use std::hint::black_box;

use num_bigint::BigInt;

use crate::{Random, Sample, time};

pub(crate) fn run(name: &str) -> Sample {
    match name {
        "json" => json(),
        "syn" => syn(),
        "maps" => maps(),
        "regex" => regex(),
        "toml" => toml(),
        "yaml" => yaml(),
        "csv" => csv(),
        "bigint" => bigint(),
        _ => panic!("no workload is called {name:?}"),
    }
}

fn word(random: &mut Random) -> String {
    (0..random.between(2, 6)).map(|_| char::from(b'a' + random.below(26) as u8)).collect()
}

/// Parses 3 MB of records into `serde_json::Value`s and prints them again, three times.
fn json() -> Sample {
    let (mut random, mut text) = (Random(5), String::from("[null"));
    while text.len() < 3_000_000 {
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

/// Parses 300 KB of Rust with `syn`, keeping every tree until the end, three times.
fn syn() -> Sample {
    let files = [include_str!("programs.rs"), include_str!("micro.rs"), include_str!("threads.rs")];
    let sources = files.repeat(300_000 / files.concat().len());
    time(1, || {
        for _ in 0..3 {
            black_box(Vec::from_iter(sources.iter().map(|source| ::syn::parse_file(source).unwrap())));
        }
    })
}

/// Builds an index of strings in an ordered map, with removals, then clones it and drops both.
fn maps() -> Sample {
    let mut random = Random(6);
    time(1, || {
        let mut index: BTreeMap<String, Vec<String>> = BTreeMap::new();
        for step in 0..130_000 {
            let key = format!("user/{}", random.below(50_000));
            if step % 5 == 4 {
                index.remove(&key);
            } else {
                index.entry(key).or_default().push(word(&mut random));
            }
        }
        black_box(index.clone());
    })
}

/// Compiles 700 regular expressions, matches each once, and keeps the last 200.
fn regex() -> Sample {
    let mut random = Random(7);
    let mut pattern = |_| {
        let [a, b, c] = [(); 3].map(|()| word(&mut random));
        format!(r"^/(?<area>{a}|{b})/[a-z0-9_-]{{2,16}}(\.{c})?\?id=\d+$")
    };
    let (patterns, mut kept) = (Vec::from_iter((0..700).map(&mut pattern)), vec![None; 200]);
    time(1, || {
        for (number, pattern) in patterns.iter().enumerate() {
            let regex = ::regex::Regex::new(pattern).unwrap();
            black_box(regex.is_match("/users/somebody.html?id=12345"));
            kept[number % 200] = Some(regex);
        }
    })
}

/// Parses a manifest of 5,000 tables with `toml_edit`, edits each and prints it again, three times.
fn toml() -> Sample {
    let (mut random, mut text) = (Random(8), String::new());
    for number in 0..5000 {
        let features = Vec::from_iter((0..random.below(6)).map(|_| word(&mut random)));
        let (name, path) = (word(&mut random), word(&mut random));
        writeln!(text, "[{name}-{number}]\nfeatures = {features:?}\nsource = {{ path = {path:?} }} # kept")
            .unwrap();
    }
    time(1, || {
        for _ in 0..3 {
            let mut document: toml_edit::DocumentMut = text.parse().unwrap();
            document.iter_mut().for_each(|(_, table)| table["version"] = toml_edit::value("1.0"));
            black_box(document.to_string());
        }
    })
}

/// Loads 1 MB of YAML with `yaml-rust2` and emits it again, twice.
fn yaml() -> Sample {
    let (mut random, mut text) = (Random(9), String::new());
    while text.len() < 1_000_000 {
        let [name, image, key] = [(); 3].map(|()| word(&mut random));
        let port = random.below(9000);
        writeln!(
            text,
            "- name: {name}\n  spec:\n    image: {image}\n    ports: [80, {port}]\n    env: {{{key}: on}}"
        )
        .unwrap();
    }
    time(1, || {
        for _ in 0..2 {
            let (documents, mut out) = (yaml_rust2::YamlLoader::load_from_str(&text).unwrap(), String::new());
            yaml_rust2::YamlEmitter::new(&mut out).dump(&documents[0]).unwrap();
            black_box(out);
        }
    })
}

/// Reads 130,000 rows with `csv`, groups them in a hash map, and sorts each group.
fn csv() -> Sample {
    let (mut random, mut text) = (Random(10), String::from("customer,item,note\n"));
    for _ in 0..130_000 {
        writeln!(text, "c{},{},{}", random.below(7000), word(&mut random), word(&mut random)).unwrap();
    }
    time(1, || {
        let mut groups: HashMap<String, Vec<Vec<String>>> = HashMap::new();
        for row in ::csv::Reader::from_reader(text.as_bytes()).into_records().map(Result::unwrap) {
            groups.entry(row[0].into()).or_default().push(row.iter().skip(1).map(String::from).collect());
        }
        groups.values_mut().for_each(|rows| rows.sort());
        black_box(groups);
    })
}

/// Finds 600 digits of pi with `num-bigint`, by Gibbons's spigot, 40 times.
fn bigint() -> Sample {
    let digits = || {
        let [mut q, mut r, mut t] = [1, 180, 60].map(BigInt::from);
        for i in 2..602u64 {
            let u = 3 * (3 * i + 1) * (3 * i + 2);
            let digit: BigInt = black_box((&q * (27 * i - 12) + 5u64 * &r) / (5u64 * &t));
            r = 10 * u * (&q * (5 * i - 2) + &r - digit * &t);
            (q, t) = (&q * (10 * i * (2 * i - 1)), &t * u);
        }
    };
    time(1, || (0..40).for_each(|_| digits()))
}

//! Layers point one way: the crate's modules, and the files of `pool`, have no circle of imports.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// The code of a file or a folder, without its comments and its tests.
fn code(path: &Path) -> String {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().map(|entry| code(&entry.unwrap().path())).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let lines = text.split("#[cfg(test)]\nmod tests").next().unwrap().lines();
    lines.filter(|line| !line.trim_start().starts_with("//")).flat_map(|line| [line, "\n"]).collect()
}

/// The names that follow `prefix`, alone or in braces.
fn names_after<'a>(code: &'a str, prefix: &'a str) -> impl Iterator<Item = &'a str> {
    let first_word =
        |text: &'a str| text.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next();
    let paths = code.split(prefix).skip(1).map(|rest| match rest.strip_prefix('{') {
        Some(list) => list.split('}').next().unwrap(),
        None => rest.split(',').next().unwrap(),
    });
    paths.flat_map(|list| list.split(',')).filter_map(first_word)
}

/// The modules of a folder that are left once all that can be put in order have been. `path` is how a module that is
/// itself a folder names the others.
fn modules_in_circles(folder: &str, path: &str) -> BTreeMap<String, BTreeSet<String>> {
    let mut uses = BTreeMap::new();
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(folder)).unwrap() {
        let file = entry.unwrap().path();
        let (name, code) = (file.file_stem().unwrap().to_str().unwrap().to_owned(), code(&file));
        let siblings = names_after(&code, "super::").filter(|_| file.is_file());
        let used = names_after(&code, path).chain(siblings).filter(|&used| used != name).map(str::to_owned);
        uses.insert(name.clone(), BTreeSet::from_iter(used));
    }
    assert!(
        uses.values().flatten().filter(|&used| uses.contains_key(used)).count() > 10,
        "no imports were found"
    );
    while let Some((lowest, _)) = uses.iter().find(|(_, used)| !used.iter().any(|it| uses.contains_key(it))) {
        uses.remove(&lowest.clone());
    }
    uses
}

#[test]
fn no_module_uses_one_that_uses_it() {
    for (folder, path) in
        [("src", "crate::"), ("src/pool", "crate::pool::"), ("src/pool/zone", "crate::pool::zone::")]
    {
        assert_eq!(modules_in_circles(folder, path), BTreeMap::new(), "in {folder}");
    }
}

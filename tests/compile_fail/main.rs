//! Misuse that safe code could attempt does not compile. Error codes are compared, not messages,
//! which change with the compiler.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

#[test]
fn misuse_is_refused_for_the_right_reason() {
    let (root, package) = (env!("CARGO_MANIFEST_DIR"), Path::new(env!("CARGO_TARGET_TMPDIR")).join("misuse"));
    let source = include_str!("misuse.rs");
    let manifest = format!(
        "[package]\nname = 'misuse'\nedition = '2024'\n[lib]\npath = 'misuse.rs'\n[workspace]\n[dependencies]\n\
         allocator-api2 = '0.2'\nrdma-heap = {{ path = {root:?}, features = ['allocator-api2'] }}\n"
    );
    std::fs::create_dir_all(&package).unwrap();
    std::fs::write(package.join("Cargo.toml"), manifest).unwrap();
    std::fs::write(package.join("misuse.rs"), source).unwrap();
    std::fs::copy(Path::new(root).join("Cargo.lock"), package.join("Cargo.lock")).unwrap();

    let check = ["check", "--offline", "--message-format=short", "--color=never", "--target-dir=target"];
    let output = Command::new(env!("CARGO")).args(check).current_dir(&package).output().unwrap();
    let printed = String::from_utf8_lossy(&output.stderr);
    let error = |line: &str| {
        let number = line.strip_prefix("misuse.rs:")?.split(':').next()?.parse::<usize>().ok()?;
        Some((number, line.split_once("error[")?.1[..5].to_owned()))
    };
    let marked = (1..)
        .zip(source.lines())
        .filter_map(|(number, line)| Some((number, line.split_once("//~ ")?.1.to_owned())));
    assert_eq!(printed.lines().filter_map(error).collect::<BTreeSet<_>>(), marked.collect(), "{printed}");
}

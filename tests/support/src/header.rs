//! Having the C compiler check our declarations of a library's types against its installed header.

use std::io::Write;
use std::process::{Command, Stdio};

/// A C expression, and the value that we take it to have.
pub type Claim = (String, usize);

/// Where each field lies and how large it is. `ours = "theirs"` is for a field that C nests or renames.
#[macro_export]
macro_rules! fields {
    ($rust:ty, $c:literal: $($($field:ident).+ $(= $path:literal)?),+) => {
        [$({
            let path = [$($path,)? stringify!($($field).+)][0];
            let size = $crate::header::size_of_field(|value: *const $rust| {
                // SAFETY: never called. Only its type is used.
                unsafe { &raw const (*value).$($field).+ }
            });
            [
                (format!("offsetof(struct {}, {path})", $c), std::mem::offset_of!($rust, $($field).+)),
                (format!("sizeof(((struct {} *)0)->{path})", $c), size),
            ]
        }),+].concat()
    };
}

/// The values of constants that have their C names.
#[macro_export]
macro_rules! constants {
    ($($name:ident),+) => { vec![$((stringify!($name).to_owned(), $name as usize)),+] };
}

#[doc(hidden)]
pub fn size_of_field<T, F>(_: fn(*const T) -> *const F) -> usize {
    size_of::<F>()
}

/// Whether every claim holds once `header` is included. The compiler prints those that do not.
pub fn compiler_agrees(header: &str, claims: &[Claim]) -> bool {
    let mut cc =
        Command::new("cc").args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped()).spawn().unwrap();
    let mut source = cc.stdin.take().unwrap();
    writeln!(source, "#include <{header}>").unwrap();
    for (expression, value) in claims {
        writeln!(source, "_Static_assert(({expression}) == {value}, \"{expression} is not {value}\");")
            .unwrap();
    }
    drop(source);
    cc.wait().unwrap().success()
}

//! What the `rdma-heap` and `rdma-heap-bw` executables share. It has no compatibility promise.

pub mod bw;
pub mod flags;

use std::fmt::Display;
use std::io::{self, Write};
use std::{fs, process};

use anstyle::{AnsiColor, Style};

/// For what works.
pub const GOOD: Style = AnsiColor::Green.on_default();
/// For what does not.
pub const BAD: Style = AnsiColor::Red.on_default().bold();
/// For headings.
pub const BOLD: Style = Style::new().bold();

/// Prints a line, with its colours only on a terminal.
///
/// It is one write, so that ranks do not break each other's lines. A reader that has gone, such as
/// `head`, leaves the exit status as it would have been.
pub fn print(text: impl Display) {
    let mut line = anstream::AutoStream::new(Vec::new(), anstream::AutoStream::choice(&io::stdout()));
    _ = writeln!(line, "{text}");
    if let Err(error) = io::stdout().write_all(&line.into_inner())
        && error.kind() != io::ErrorKind::BrokenPipe
    {
        complain(format_args!("cannot write the output: {error}"));
        process::exit(1);
    }
}

/// Prints an error, in the form that `clap` gives its own.
pub fn complain(error: impl Display) {
    _ = writeln!(anstream::stderr(), "{BAD}error:{BAD:#} {error}");
}

/// Prints a warning on standard error.
pub fn warn(warning: impl Display) {
    _ = writeln!(anstream::stderr(), "{BOLD}rdma-heap: warning:{BOLD:#} {warning}");
}

/// This machine's name, which tells one rank's output from another's.
pub fn host() -> String {
    let name = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or("unknown".into());
    name.trim().escape_debug().to_string()
}

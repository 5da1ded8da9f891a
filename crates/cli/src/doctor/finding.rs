//! What one check found, and how that is printed.

use std::fmt::{Display, Write};

use anstyle::{AnsiColor, Style};
use rdma_heap::Error;
use rdma_heap_cli::{BAD, BOLD, GOOD};
use serde::Serialize;

/// The column at which a finding's text starts.
const MARGIN: usize = 21;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Status {
    Ok,
    /// Worth knowing, and no fault.
    Note,
    /// RDMA works, but slowly, within a tight limit, or perhaps not as was meant.
    Warning,
    /// RDMA does not work as asked.
    Problem,
}

#[derive(Debug, Serialize)]
pub(super) struct Finding {
    check: &'static str,
    pub(super) status: Status,
    /// The name of the library's `ErrorKind`, if an error of its is behind this.
    cause: Option<String>,
    summary: String,
    details: Vec<String>,
    /// Those that need no root come first.
    fixes: Vec<String>,
}

impl Finding {
    pub(super) fn new(check: &'static str, status: Status, summary: impl Display) -> Self {
        Self { check, status, cause: None, summary: summary.to_string(), details: vec![], fixes: vec![] }
    }

    /// From a message of the library's, which is the cause and then the fix: a list of them on lines of
    /// their own, or else all after the first sentence.
    pub(super) fn from_message(check: &'static str, status: Status, message: &str) -> Self {
        let (summary, fixes) =
            message.split_once('\n').or_else(|| message.split_once(". ")).unwrap_or((message, ""));
        fixes.lines().map(str::trim).fold(Self::new(check, status, summary), Self::fix)
    }

    pub(super) fn from_error(check: &'static str, error: &Error) -> Self {
        let cause = Some(format!("{:?}", error.kind()));
        Self { cause, ..Self::from_message(check, Status::Problem, &error.to_string()) }
    }

    pub(super) fn at_least(self, status: Status) -> Self {
        Self { status: self.status.max(status), ..self }
    }

    pub(super) fn detail(mut self, text: impl Display) -> Self {
        self.details.push(text.to_string());
        self
    }

    pub(super) fn fix(mut self, text: impl Display) -> Self {
        self.fixes.push(text.to_string());
        self
    }

    /// Puts a fix that needs no root before the others.
    pub(super) fn first_fix(mut self, text: impl Display) -> Self {
        self.fixes.insert(0, text.to_string());
        self
    }

    /// Its lines, wrapped if there is a terminal's `width` to fit.
    pub(super) fn text(&self, width: Option<usize>) -> String {
        let (word, style): (_, Style) = match self.status {
            Status::Ok => ("ok", GOOD),
            Status::Note => ("note", AnsiColor::Cyan.on_default()),
            Status::Warning => ("warning", AnsiColor::Yellow.on_default().bold()),
            Status::Problem => ("PROBLEM", BAD),
        };
        let room = width.map_or(usize::MAX, |width| width.saturating_sub(MARGIN).max(30));
        let wrapping = textwrap::Options::new(room)
            .break_words(false)
            .word_splitter(textwrap::WordSplitter::NoHyphenation);
        let mut text = String::new();
        let mut paragraph = |label: String, body: &str, indent| {
            let body = body.replace(char::is_control, " ");
            let lines = textwrap::wrap(&body, wrapping.clone().subsequent_indent(indent));
            _ = writeln!(text, "{label}{}", lines.join(&format!("\n{:MARGIN$}", "")));
        };
        paragraph(format!("{style}{word:8}{style:#}{BOLD}{:13}{BOLD:#}", self.check), &self.summary, "");
        self.details.iter().for_each(|detail| paragraph(" ".repeat(MARGIN), detail, "  "));
        self.fixes.iter().for_each(|fix| paragraph(format!("{style}{:>MARGIN$}{style:#}", "fix: "), fix, ""));
        text
    }
}

//! Showing lines on the whole terminal, again and again, until the user quits.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use crossterm::event::{self, Event, KeyCode, KeyModifiers};
use crossterm::terminal::{self, Clear, ClearType};
use crossterm::{cursor, execute, queue};

const REFRESH: Duration = Duration::from_secs(1);
/// A large folder is read for at most one part in this many of the time, to spare its file system.
const REST_FACTOR: u32 = 10;

/// Gives the terminal back as it was, even after a panic.
struct Taken;

impl Drop for Taken {
    fn drop(&mut self) {
        _ = execute!(io::stdout(), terminal::EnableLineWrap, cursor::Show, terminal::LeaveAlternateScreen);
        _ = terminal::disable_raw_mode();
    }
}

/// `frame` gives the lines for a width and a height.
pub(super) fn show(mut frame: impl FnMut(usize, usize) -> Vec<String>) -> io::Result<()> {
    terminal::enable_raw_mode()?;
    let _taken = Taken;
    execute!(io::stdout(), terminal::EnterAlternateScreen, terminal::DisableLineWrap, cursor::Hide)?;
    let mut last_cost = Duration::ZERO;
    loop {
        // A terminal that does not know its size says zero.
        let (width, height) =
            terminal::size().ok().filter(|&(width, height)| width > 0 && height > 1).unwrap_or((80, 24));
        let began = Instant::now();
        let lines = frame(width.into(), height.into());
        // One slow frame, such as the first, has only opened libraries.
        let rest = (began.elapsed().min(last_cost) * REST_FACTOR).max(REFRESH);
        last_cost = began.elapsed();
        let hint = format!("q quits. Refreshed every {} s.", rest.as_secs());
        let mut screen = Vec::new();
        for row in 0..height {
            let line = if row == height - 1 {
                &hint
            } else {
                lines.get(usize::from(row)).map_or("", String::as_str)
            };
            queue!(screen, cursor::MoveTo(0, row), Clear(ClearType::UntilNewLine))?;
            let mut text = anstream::AutoStream::new(Vec::new(), anstream::AutoStream::choice(&io::stdout()));
            write!(text, "{line}")?;
            screen.extend(text.into_inner());
        }
        io::stdout().write_all(&screen)?;
        io::stdout().flush()?;
        if wants_to_quit(Instant::now() + rest)? {
            return Ok(());
        }
    }
}

/// Waits until then, or until the terminal's size changes.
fn wants_to_quit(until: Instant) -> io::Result<bool> {
    while event::poll(until.saturating_duration_since(Instant::now()))? {
        match event::read()? {
            Event::Key(key) if matches!(key.code, KeyCode::Char('q' | 'Q') | KeyCode::Esc) => {
                return Ok(true);
            }
            Event::Key(key) if (key.code, key.modifiers) == (KeyCode::Char('c'), KeyModifiers::CONTROL) => {
                return Ok(true);
            }
            Event::Resize(..) => break,
            _ => {}
        }
    }
    Ok(false)
}

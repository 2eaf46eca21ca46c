//! Faults and warnings, each with its file, line and field.

use std::cell::{Cell, RefCell};
use std::fmt::{self, Display};
use std::io::{self, Write};
use std::path::Path;
use std::rc::Rc;

use crate::Result;
use crate::count;

/// Any more are only counted.
const MOST_LISTED: usize = 1000;

#[derive(Clone)]
pub struct Place {
    pub file: Rc<Path>,
    /// Zero stands for the whole file.
    pub line: usize,
    pub field: String,
}

impl Place {
    pub fn file(path: &Path) -> Self {
        Self { file: path.into(), line: 0, field: String::new() }
    }

    pub fn at_line(&self, line: usize) -> Self {
        Self { line, ..self.clone() }
    }

    pub fn child(&self, key: &str) -> Self {
        let dot = if self.field.is_empty() { "" } else { "." };
        Self { field: format!("{}{dot}{key:.80}", self.field), ..self.clone() }
    }
}

impl Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.file.display())?;
        if self.line > 0 { write!(f, ":{}", self.line) } else { Ok(()) }
    }
}

#[derive(Default)]
pub struct Findings {
    fault_lines: RefCell<Vec<String>>,
    warning_lines: RefCell<Vec<String>>,
    faults: Cell<usize>,
    warnings: Cell<usize>,
}

impl Findings {
    /// Returns `None`, for the reader that met the fault to pass on.
    pub fn fault<T>(&self, place: &Place, message: impl Display) -> Option<T> {
        self.faults.update(|faults| faults + 1);
        list(&self.fault_lines, "fault", place, message);
        None
    }

    pub fn warn(&self, place: &Place, message: impl Display) {
        self.warnings.update(|warnings| warnings + 1);
        list(&self.warning_lines, "warning", place, message);
    }

    pub fn faults(&self) -> usize {
        self.faults.get()
    }

    pub fn warnings(&self) -> usize {
        self.warnings.get()
    }

    pub fn print_faults(&self, out: &mut impl Write) -> io::Result<()> {
        print(&self.fault_lines.borrow(), self.faults(), "more fault", out)
    }

    pub fn print_warnings(&self, out: &mut impl Write) -> io::Result<()> {
        print(&self.warning_lines.borrow(), self.warnings(), "more warning", out)
    }

    pub fn require_sound(&self) -> Result<()> {
        match self.faults() {
            0 => Ok(()),
            faults => Err(format!("found {}", count(faults, "fault")).into()),
        }
    }
}

fn list(lines: &RefCell<Vec<String>>, kind: &str, place: &Place, message: impl Display) {
    let mut lines = lines.borrow_mut();
    if lines.len() < MOST_LISTED {
        let colon = if place.field.is_empty() { "" } else { ": " };
        lines.push(printable(&format!("{place}: {kind}: {}{colon}{message}", place.field)));
    }
}

fn print(lines: &[String], total: usize, noun: &str, out: &mut impl Write) -> io::Result<()> {
    lines.iter().try_for_each(|line| writeln!(out, "{line}"))?;
    if total > lines.len() {
        writeln!(out, "and {}", count(total - lines.len(), noun))?;
    }
    Ok(())
}

/// One line of bounded length, in which text from a file cannot steer the terminal.
pub fn printable(text: &str) -> String {
    let mut line = String::new();
    for letter in text.chars().take(2000) {
        if letter.is_control() { line.extend(letter.escape_default()) } else { line.push(letter) }
    }
    line
}

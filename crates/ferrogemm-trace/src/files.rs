//! Finding, reading and writing the files of a folder, within limits.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::document::{Node, SyntaxError, parse_json};
use crate::findings::{Findings, Place, printable};

/// For a JSON file, and for one line of a JSONL file. A trace's log may take 5 MiB before escaping.
pub const LARGEST_DOCUMENT: u64 = 32 << 20;
const LARGEST_JSONL_FILE: u64 = 1 << 30;
pub const NOT_PLAIN: &str = "is not a plain file";

/// Says which file an error is about.
pub fn about(path: &Path) -> impl Fn(io::Error) -> String {
    move |error| printable(&format!("{}: {error}", path.display()))
}

/// The files below a folder, in order. Hidden entries and links to folders are passed over.
pub fn find(folder: &Path, extensions: &[&str], findings: &Findings) -> Vec<PathBuf> {
    let (mut files, mut folders) = (Vec::new(), vec![folder.to_owned()]);
    while let Some(folder) = folders.pop() {
        let entries = fs::read_dir(&folder).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let entries = match entries {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => findings.fault(&Place::file(&folder), error),
            Ok(entries) => Some(entries),
        };
        for entry in entries.unwrap_or_default() {
            let path = entry.path();
            if entry.file_name().as_encoded_bytes().starts_with(b".") {
                continue;
            } else if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                folders.push(path);
            } else if path.is_dir() {
                findings.warn(&Place::file(&path), "is a link to a folder, and is passed over");
            } else if path.extension().is_some_and(|found| extensions.iter().any(|e| found == *e)) {
                files.push(path);
            }
        }
    }
    files.sort();
    files
}

/// Refuses pipes and devices, which might never end. Also returns the file's size.
fn open(path: &Path) -> io::Result<(File, u64)> {
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() {
        return Err(io::Error::other(NOT_PLAIN));
    }
    Ok((File::open(path)?, metadata.len()))
}

fn too_large(limit: u64) -> String {
    format!("is larger than {} MiB", limit >> 20)
}

fn read_bytes(place: &Place, limit: u64, findings: &Findings) -> Option<Vec<u8>> {
    let read = || {
        let (file, size) = open(&place.file)?;
        if size > limit {
            return Err(io::Error::other(too_large(limit)));
        }
        let mut bytes = Vec::new();
        file.take(limit).read_to_end(&mut bytes)?;
        if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") {
            return Err(io::Error::other("is UTF-16. Save it as UTF-8"));
        }
        Ok(bytes)
    };
    read().map_or_else(|error| findings.fault(place, error), Some)
}

/// Drops a byte-order mark, and ends every line with a line feed.
fn decode(bytes: &[u8], first_line: usize) -> Result<String, SyntaxError> {
    let text = str::from_utf8(bytes).map_err(|error| SyntaxError {
        line: first_line + bytes[..error.valid_up_to()].iter().filter(|&&b| b == b'\n').count(),
        message: "is not UTF-8. Save it as UTF-8".into(),
        cut_short: error.error_len().is_none(),
    })?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

pub fn note<T>(result: Result<T, SyntaxError>, file: &Place, findings: &Findings) -> Option<T> {
    result.map_or_else(|error| findings.fault(&file.at_line(error.line), error.message), Some)
}

pub fn read_text(file: &Place, limit: u64, findings: &Findings) -> Option<String> {
    note(decode(&read_bytes(file, limit, findings)?, 1), file, findings)
}

pub fn read_json(file: &Place, findings: &Findings) -> Option<Node> {
    note(parse_json(&read_text(file, LARGEST_DOCUMENT, findings)?, 1), file, findings)
}

/// A last line whose writer was interrupted.
pub struct Fragment {
    pub place: Place,
    pub offset: u64,
}

pub fn read_json_lines(
    file: &Place,
    findings: &Findings,
    mut each: impl FnMut(&Node),
) -> Option<Fragment> {
    let bytes = read_bytes(file, LARGEST_JSONL_FILE, findings)?;
    let (mut line, mut offset, mut faults) = (1, 0, 0);
    for piece in bytes.split_inclusive(|byte| b"\r\n".contains(byte)) {
        let end = offset + piece.len();
        match parse_line(piece, line) {
            Ok(node) => node.iter().for_each(&mut each),
            Err(error) if error.cut_short && !matches!(piece.last(), Some(b'\r' | b'\n')) => {
                return Some(Fragment { place: file.at_line(line), offset: offset as u64 });
            }
            Err(_) if faults == 20 => {
                return findings.fault(file, "does not hold one JSON object on each line");
            }
            Err(error) => {
                findings.fault::<()>(&file.at_line(line), error.message);
                faults += 1;
            }
        }
        line += usize::from(!bytes[end - 1..].starts_with(b"\r\n"));
        offset = end;
    }
    None
}

fn parse_line(bytes: &[u8], line: usize) -> Result<Option<Node>, SyntaxError> {
    if bytes.len() as u64 > LARGEST_DOCUMENT {
        return Err(SyntaxError { line, message: too_large(LARGEST_DOCUMENT), cut_short: false });
    }
    match decode(bytes, line)?.trim() {
        "" => Ok(None),
        text => parse_json(text, line).map(Some),
    }
}

/// A name from a file as one step of a path. Different names stay different.
pub fn path_step(name: &str) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || "_-.+ ".contains(c);
    if name.len() <= 200 && name.chars().all(is_plain) && !name.starts_with('.') {
        return name.into();
    }
    let stem: String = name.chars().map(|c| if c.is_alphanumeric() { c } else { '_' }).collect();
    format!("{stem:.40}~{:.16}", blake3::hash(name.as_bytes()).to_hex())
}

/// Readers see the old file or the new one, never a part.
pub fn replace(path: &Path, text: &str) -> io::Result<()> {
    let folder = path.parent().unwrap_or(Path::new("."));
    fs::create_dir_all(folder)?;
    let mut file =
        tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
    file.write_all(text.as_bytes())?;
    file.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::path::Component;

    use super::*;

    #[test]
    fn names_become_distinct_steps() {
        let long = "🦀".repeat(300);
        let names = ["a_b", "a/b", "a\\b", "a\0b", "..", ".", "/etc", "../x", &long, &long[4..]];
        let steps: std::collections::HashSet<_> = names.map(path_step).into();
        assert!(steps.len() == names.len() && steps.contains("a_b"));
        for step in steps {
            let parts: Vec<_> = Path::new(&step).components().collect();
            assert!(matches!(parts[..], [Component::Normal(_)]) && step.len() <= 200, "{step}");
        }
    }
}

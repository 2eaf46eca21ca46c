//! JSON files as Python and Windows write them.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use serde_json::{Map, Value};

pub type Object = Map<String, Value>;

/// Lists of unquantized modules can take up a megabyte. The parser bounds nesting, at 128 levels.
pub const CONFIG_MEBIBYTES: u64 = 16;
/// Where models with several parts describe their language model.
pub const TEXT_SECTIONS: [&str; 3] = ["text_config", "llm_config", "language_config"];
/// Python writes these words, which JSON lacks. In memory they are strings that start with a NUL.
const NOT_FINITE: [&str; 3] = ["-Infinity", "Infinity", "NaN"];

pub fn read(path: &Path, mebibytes: u64) -> Result<Object, String> {
    let (mut bytes, limit) = (Vec::new(), mebibytes << 20);
    let length = File::open(path).and_then(|file| file.take(limit + 1).read_to_end(&mut bytes));
    if length.map_err(|error| error.to_string())? as u64 > limit {
        return Err(format!("larger than {mebibytes} MiB, which is the limit for such a file"));
    }
    parse(&decode(&bytes))
}

pub fn parse(text: &str) -> Result<Object, String> {
    match serde_json::from_str(&quote_not_finite(text)) {
        Ok(Value::Object(fields)) => Ok(fields),
        Ok(_) => Err("expected a JSON object".into()),
        Err(error) => Err(format!("not valid JSON: {error}")),
    }
}

pub(crate) fn write(path: &Path, value: &Value) -> io::Result<()> {
    let restore = |text: String, word: &&str| text.replace(&stand_in(word), word);
    let mut ascii = String::new();
    // Escapes read the same in any locale. Only strings can have characters that need them.
    for unit in NOT_FINITE.iter().fold(format!("{value:#}\n"), restore).encode_utf16() {
        match u8::try_from(unit).ok().filter(u8::is_ascii) {
            Some(byte) => ascii.push(byte.into()),
            None => ascii += &format!("\\u{unit:04x}"),
        }
    }
    fs::write(path, ascii)
}

/// A field that is not null, from the language model's section or else the top level.
pub fn model_field<'a>(config: &'a Object, name: &str) -> Option<&'a Value> {
    let sections = TEXT_SECTIONS.iter().filter_map(|section| config.get(*section)?.as_object());
    sections.chain([config]).find_map(|fields| fields.get(name).filter(|value| !value.is_null()))
}

/// Windows writes byte-order marks and UTF-16.
fn decode(bytes: &[u8]) -> String {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(
            &rest.as_chunks().0.iter().map(|&pair| unit(pair)).collect::<Vec<_>>(),
        )
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    }
}

fn stand_in(word: &str) -> String {
    format!(r#""\u0000{word}""#)
}

fn quote_not_finite(text: &str) -> String {
    let (bytes, mut quoted) = (text.as_bytes(), String::with_capacity(text.len()));
    let (mut copied, mut at, mut is_in_string) = (0, 0, false);
    while let Some(byte) = bytes.get(at) {
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' => at += 1,
            b'-' | b'I' | b'N' if !is_in_string && at >= copied => {
                if let Some(word) = NOT_FINITE.iter().find(|word| text[at..].starts_with(*word)) {
                    quoted.extend([&text[copied..at], &stand_in(word)]);
                    copied = at + word.len();
                }
            }
            _ => {}
        }
        at += 1;
    }
    quoted + &text[copied..]
}

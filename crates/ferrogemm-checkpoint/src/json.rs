//! JSON files as Python and Windows write them.

use std::collections::TryReserveError;
use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;

use jiter::{AsciiFormat, Jiter, JiterError, JsonWriter, Peek, PrettyFormat};
use serde_json::{Map, Number, Value};

pub type Object = Map<String, Value>;

/// Lists of unquantized modules can take up a megabyte.
pub const CONFIG_MEBIBYTES: u64 = 16;
/// Where models with several parts describe their language model.
pub const TEXT_SECTIONS: [&str; 3] = ["text_config", "llm_config", "language_config"];
const MOST_LEVELS: usize = 128;
/// A value takes far more memory than text, so a limit on the file's size is not enough.
const MOST_VALUES: usize = 2_000_000;
/// A `Value` cannot hold Python's NaN, infinities and long integers. In memory they are strings of
/// this and their text.
const VERBATIM: &str = "\0number ";

pub fn read(path: &Path, mebibytes: u64) -> Result<Object, String> {
    let (mut bytes, limit) = (Vec::new(), mebibytes << 20);
    let length = File::open(path).and_then(|file| file.take(limit + 1).read_to_end(&mut bytes));
    if length.map_err(|error| error.to_string())? as u64 > limit {
        return Err(format!("larger than {mebibytes} MiB, which is the limit for such a file"));
    }
    // This follows a byte-order mark, as Windows writes, even to UTF-16.
    parse(&encoding_rs::UTF_8.decode(&bytes).0)
}

pub fn parse(text: &str) -> Result<Object, String> {
    let mut fields = Object::new();
    Parser::new(text).document(|parser, name| {
        fields.insert(name, parser.value(1)?);
        Ok(())
    })?;
    Ok(fields)
}

/// The names of an object's members and where in `text` their values are, for an object that is
/// too large to hold parsed.
pub(crate) fn members(text: &str, most: usize) -> Result<Vec<(String, Range<usize>)>, String> {
    let mut members = Vec::new();
    Parser::new(text).document(|parser, name| {
        let start = parser.tokens.current_index();
        parser.tokens.next_skip()?;
        members.push((name, start..parser.tokens.current_index()));
        if members.len() > most {
            return Err(Problem::Other(format!("more than {most} entries, which is the limit")));
        }
        Ok(())
    })?;
    Ok(members)
}

/// In ASCII, since escapes read the same in any locale.
pub(crate) fn write(path: &Path, value: &Value) -> io::Result<()> {
    let mut text = Vec::new();
    let mut writer = JsonWriter::with_format(&mut text, AsciiFormat::new(PrettyFormat::new(2)));
    write_value(&mut writer, value)?;
    writer.finish();
    text.push(b'\n');
    fs::write(path, text)
}

/// As the file had it, for a message.
pub(crate) fn text_of(value: &Value) -> String {
    let verbatim = value.as_str().and_then(|text| text.strip_prefix(VERBATIM));
    verbatim.map_or_else(|| value.to_string(), String::from)
}

/// A field that is not null, from the language model's section or else the top level.
pub fn model_field<'a>(config: &'a Object, name: &str) -> Option<&'a Value> {
    let sections = TEXT_SECTIONS.iter().filter_map(|section| config.get(*section)?.as_object());
    sections.chain([config]).find_map(|fields| fields.get(name).filter(|value| !value.is_null()))
}

enum Problem {
    Syntax(JiterError),
    Other(String),
}

impl From<JiterError> for Problem {
    fn from(error: JiterError) -> Self {
        Self::Syntax(error)
    }
}

/// Collects what jiter parses, which unlike serde_json takes all that Python writes.
struct Parser<'a> {
    tokens: Jiter<'a>,
    values: usize,
}

impl<'a> Parser<'a> {
    fn new(text: &'a str) -> Self {
        Self { tokens: Jiter::new(text.as_bytes()).with_allow_inf_nan(), values: 0 }
    }

    /// The whole text is one object, and `member` consumes the value of each name.
    fn document(
        mut self,
        member: impl FnMut(&mut Self, String) -> Result<(), Problem>,
    ) -> Result<(), String> {
        let read = || {
            if self.tokens.peek()? != Peek::Object {
                self.tokens.next_skip()?;
                return Err(Problem::Other("expected a JSON object".into()));
            }
            self.object(member)?;
            Ok(self.tokens.finish()?)
        };
        read().map_err(|problem| match problem {
            Problem::Syntax(error) => {
                format!("not valid JSON: {}", error.description(&self.tokens))
            }
            Problem::Other(problem) => problem,
        })
    }

    fn object(
        &mut self,
        mut member: impl FnMut(&mut Self, String) -> Result<(), Problem>,
    ) -> Result<(), Problem> {
        let mut next = self.tokens.known_object()?.map(String::from);
        while let Some(name) = next {
            member(self, name)?;
            next = self.tokens.next_key()?.map(String::from);
        }
        Ok(())
    }

    fn value(&mut self, level: usize) -> Result<Value, Problem> {
        self.values += 1;
        if self.values > MOST_VALUES {
            return Err(Problem::Other(format!(
                "more than {MOST_VALUES} values, which is the limit"
            )));
        } else if level >= MOST_LEVELS {
            return Err(Problem::Other(format!(
                "nested past the recursion limit of {MOST_LEVELS}"
            )));
        }
        Ok(match self.tokens.peek()? {
            Peek::Null => self.tokens.known_null().map(|()| Value::Null)?,
            peek @ (Peek::True | Peek::False) => self.tokens.known_bool(peek)?.into(),
            Peek::String => match self.tokens.known_str()? {
                // Such a string is kept as its text too, or it would be written as a number.
                text if text.starts_with(VERBATIM) => {
                    format!("{VERBATIM}{}", Value::from(text)).into()
                }
                text => text.into(),
            },
            Peek::Array => {
                let (mut items, mut next) = (Vec::new(), self.tokens.known_array()?);
                while next.is_some() {
                    items.push(self.value(level + 1)?);
                    next = self.tokens.array_step()?;
                }
                items.into()
            }
            Peek::Object => {
                let mut fields = Object::new();
                self.object(|parser, name| {
                    fields.insert(name, parser.value(level + 1)?);
                    Ok(())
                })?;
                fields.into()
            }
            peek => number(&String::from_utf8_lossy(self.tokens.known_number_bytes(peek)?)),
        })
    }
}

fn number(text: &str) -> Value {
    let is_exact = |number: &Number| !number.is_f64() || text.contains(['.', 'e', 'E']);
    text.parse()
        .ok()
        .filter(is_exact)
        .map_or_else(|| format!("{VERBATIM}{text}").into(), Value::Number)
}

fn write_value(
    writer: &mut JsonWriter<'_, AsciiFormat<PrettyFormat>>,
    value: &Value,
) -> Result<(), TryReserveError> {
    match value {
        Value::String(text) => match text.strip_prefix(VERBATIM) {
            Some(number) => writer.write_raw(number),
            None => writer.write_str(text),
        },
        Value::Array(items) => {
            writer.start_array()?;
            items.iter().try_for_each(|item| write_value(writer, item))?;
            writer.end_array()
        }
        Value::Object(fields) => {
            writer.start_object()?;
            for (name, field) in fields {
                writer.write_key(name)?;
                write_value(writer, field)?;
            }
            writer.end_object()
        }
        scalar => writer.write_raw(&scalar.to_string()),
    }
}

//! JSON and TOML as one kind of tree, whose values know their lines.

use std::collections::HashSet;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

pub const DEEPEST: usize = 64;
const MOST_VALUES: usize = 1_000_000;

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub line: usize,
    pub value: Value,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Null,
    Bool(bool),
    Integer(i64),
    Float(f64),
    Text(String),
    List(Vec<Node>),
    /// In the file's order, which for a definition's tensors is the order of the call.
    Table(Vec<(String, Node)>),
}

#[derive(Debug)]
pub struct SyntaxError {
    pub line: usize,
    pub message: String,
    /// The text ended inside a value.
    pub cut_short: bool,
}

type Parsed<T> = Result<T, SyntaxError>;

/// Also takes the words that Python writes for numbers that are not finite.
pub fn parse_json(text: &str, first_line: usize) -> Parsed<Node> {
    let mut parser = Parser { rest: text, line: first_line, values: 0 };
    let node = parser.node(0)?;
    parser.skip_space();
    if parser.rest.is_empty() { Ok(node) } else { Err(parser.expected("nothing more")) }
}

struct Parser<'a> {
    rest: &'a str,
    line: usize,
    values: usize,
}

impl Parser<'_> {
    fn error(&self, message: String) -> SyntaxError {
        SyntaxError { line: self.line, message, cut_short: false }
    }

    fn expected(&self, what: &str) -> SyntaxError {
        let next: String = self.rest.chars().take_while(|&c| c != '\n').take(20).collect();
        let found = if self.rest.is_empty() { "the end".into() } else { format!("`{next}`") };
        let error = self.error(format!("not valid JSON: expected {what}, found {found}"));
        SyntaxError { cut_short: self.rest.is_empty(), ..error }
    }

    fn skip_space(&mut self) {
        let rest = self.rest.trim_start_matches([' ', '\t', '\r', '\n']);
        self.line += self.rest[..self.rest.len() - rest.len()].matches('\n').count();
        self.rest = rest;
    }

    fn take(&mut self, mark: char) -> bool {
        self.skip_space();
        self.rest.strip_prefix(mark).map(|rest| self.rest = rest).is_some()
    }

    fn node(&mut self, depth: usize) -> Parsed<Node> {
        self.skip_space();
        let line = self.line;
        self.values += 1;
        if self.values > MOST_VALUES {
            return Err(self.error(format!("holds more than {MOST_VALUES} values")));
        }
        if depth >= DEEPEST && self.rest.starts_with(['{', '[']) {
            return Err(self.error(too_deep()));
        }
        let value = if self.take('{') {
            let mut keys = HashSet::new();
            Value::Table(self.sequence('}', |parser| parser.entry(&mut keys, depth + 1))?)
        } else if self.take('[') {
            Value::List(self.sequence(']', |parser| parser.node(depth + 1))?)
        } else if self.rest.starts_with('"') {
            Value::Text(self.text()?)
        } else {
            self.word()?
        };
        Ok(Node { line, value })
    }

    fn sequence<T>(
        &mut self,
        close: char,
        mut item: impl FnMut(&mut Self) -> Parsed<T>,
    ) -> Parsed<Vec<T>> {
        let mut items = Vec::new();
        while !self.take(close) {
            if !items.is_empty() && !self.take(',') {
                return Err(self.expected(&format!("`,` or `{close}`")));
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn entry(&mut self, keys: &mut HashSet<String>, depth: usize) -> Parsed<(String, Node)> {
        self.skip_space();
        if !self.rest.starts_with('"') {
            return Err(self.expected("a key in double quotes"));
        }
        let key = self.text()?;
        if !keys.insert(key.clone()) {
            return Err(self.error(format!("the key `{key:.80}` is given twice")));
        }
        if !self.take(':') {
            return Err(self.expected("`:`"));
        }
        Ok((key, self.node(depth)?))
    }

    fn text(&mut self) -> Parsed<String> {
        let mut stream = serde_json::Deserializer::from_str(self.rest).into_iter::<String>();
        match stream.next() {
            Some(Ok(text)) => {
                self.rest = &self.rest[stream.byte_offset()..];
                Ok(text)
            }
            failure => {
                let cut_short = matches!(failure, Some(Err(error)) if error.is_eof());
                let what = "a string that ends on its line, with sound escapes";
                Err(SyntaxError { cut_short, ..self.expected(what) })
            }
        }
    }

    fn word(&mut self) -> Parsed<Value> {
        let in_word = |c: char| c.is_ascii_alphanumeric() || "+-.".contains(c);
        let rest = self.rest.trim_start_matches(in_word);
        let value = match &self.rest[..self.rest.len() - rest.len()] {
            "null" => Some(Value::Null),
            "true" => Some(Value::Bool(true)),
            "false" => Some(Value::Bool(false)),
            word => match serde_json::from_str::<serde_json::Number>(word) {
                // The standard library rounds correctly, so scalars come back as they were.
                Ok(number) => {
                    number.as_i64().map(Value::Integer).or(word.parse().ok().map(Value::Float))
                }
                Err(_) => not_finite(word).map(Value::Float),
            },
        };
        let error = || SyntaxError { cut_short: rest.is_empty(), ..self.expected("a value") };
        let value = value.ok_or_else(error)?;
        self.rest = rest;
        Ok(value)
    }
}

fn too_deep() -> String {
    format!("is nested more than {DEEPEST} levels deep")
}

pub fn not_finite(word: &str) -> Option<f64> {
    ["NaN", "Infinity", "-Infinity"].contains(&word).then(|| word.parse().ok())?
}

/// The format spells numbers that JSON lacks as strings.
pub fn float_json(number: f64) -> serde_json::Value {
    match number {
        f64::INFINITY => "Infinity".into(),
        f64::NEG_INFINITY => "-Infinity".into(),
        _ if number.is_nan() => "NaN".into(),
        _ => number.into(),
    }
}

pub fn parse_toml(text: &str) -> Parsed<Node> {
    let lines = Lines(text.match_indices('\n').map(|(at, _)| at).collect());
    let table = DeTable::parse(text).map_err(|error| SyntaxError {
        line: lines.of(error.span().map_or(0, |span| span.start)),
        message: format!("not valid TOML: {}", error.message()),
        cut_short: false,
    })?;
    lines.convert(Spanned::new(table.span(), DeValue::Table(table.into_inner())), 0)
}

/// Where each line ends.
struct Lines(Vec<usize>);

impl Lines {
    fn of(&self, offset: usize) -> usize {
        1 + self.0.partition_point(|&end| end < offset)
    }

    fn convert(&self, value: Spanned<DeValue>, depth: usize) -> Parsed<Node> {
        let line = self.of(value.span().start);
        if depth > DEEPEST {
            return Err(SyntaxError { line, message: too_deep(), cut_short: false });
        }
        let inner = |value| self.convert(value, depth + 1);
        let value = match value.into_inner() {
            DeValue::String(text) => Value::Text(text.into()),
            DeValue::Boolean(flag) => Value::Bool(flag),
            DeValue::Integer(number) => i64::from_str_radix(number.as_str(), number.radix())
                .map_or(Value::Float(f64::INFINITY), Value::Integer),
            DeValue::Float(number) => Value::Float(number.as_str().parse().unwrap_or(f64::NAN)),
            DeValue::Datetime(time) => Value::Text(time.to_string()),
            DeValue::Array(items) => {
                Value::List(items.into_iter().map(inner).collect::<Parsed<_>>()?)
            }
            DeValue::Table(table) => Value::Table(
                (table.into_iter())
                    .map(|(key, value)| Ok((key.into_inner().into(), inner(value)?)))
                    .collect::<Parsed<_>>()?,
            ),
        };
        Ok(Node { line, value })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str =
        r#"{"a": [1, -2.5e3, true, null, {}], "é\n": {"b": "\ud83e\udd80", "c": []}}"#;

    fn plain(node: &Node) -> serde_json::Value {
        match &node.value {
            Value::Null => serde_json::Value::Null,
            Value::Bool(flag) => (*flag).into(),
            Value::Integer(number) => (*number).into(),
            Value::Float(number) => (*number).into(),
            Value::Text(text) => text.as_str().into(),
            Value::List(items) => items.iter().map(plain).collect(),
            Value::Table(entries) => entries.iter().map(|(key, node)| (key, plain(node))).collect(),
        }
    }

    #[test]
    fn agrees_with_serde_on_damaged_text() {
        let mut random = fastrand::Rng::with_seed(1);
        let marks: Vec<char> = "{}[],:\"\\ \n-+.0e".chars().collect();
        for _ in 0..5000 {
            let mut letters: Vec<char> = SAMPLE.chars().collect();
            let at = random.usize(..letters.len());
            let new = random.bool().then(|| marks[random.usize(..marks.len())]);
            letters.splice(at..at + random.usize(..2), new);
            let text: String = letters.into_iter().collect();
            let ours = parse_json(&text, 1).ok().map(|node| plain(&node));
            assert_eq!(ours, serde_json::from_str(&text).ok(), "{text}");
        }
    }

    #[test]
    fn every_prefix_is_cut_short() {
        for (end, _) in SAMPLE.char_indices() {
            assert!(parse_json(&SAMPLE[..end], 1).unwrap_err().cut_short, "{}", &SAMPLE[..end]);
        }
        assert!(!parse_json("{} x", 1).unwrap_err().cut_short);
    }

    #[test]
    fn nesting_is_bounded() {
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert!(parse_json(&nested(DEEPEST), 1).is_ok());
        for depth in [DEEPEST + 1, 100_000] {
            assert_eq!(parse_json(&nested(depth), 1).unwrap_err().message, too_deep());
            assert!(parse_toml(&format!("a = {}", nested(depth))).is_err());
            assert!(parse_toml(&format!("{}a = 1", "a.".repeat(depth))).is_err());
        }
    }
}

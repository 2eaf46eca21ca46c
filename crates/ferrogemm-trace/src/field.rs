//! Reads typed values out of a document, and notes every fault on the way.

use std::fmt::Display;

use crate::document::{Node, Value};
use crate::findings::{Findings, Place};

pub struct Field<'a> {
    pub node: &'a Node,
    pub place: Place,
    findings: &'a Findings,
}

/// Reads a whole document. It yields nothing if any part of it has a fault.
pub fn read_document<T>(
    node: &Node,
    file: &Place,
    findings: &Findings,
    read: impl FnOnce(&Field) -> Option<T>,
) -> Option<T> {
    let faults = findings.faults();
    let value = read(&Field { node, place: file.at_line(node.line), findings });
    value.filter(|_| findings.faults() == faults)
}

impl<'a> Field<'a> {
    pub fn fault<T>(&self, message: impl Display) -> Option<T> {
        self.findings.fault(&self.place, message)
    }

    pub fn warn(&self, message: impl Display) {
        self.findings.warn(&self.place, message);
    }

    pub fn expected<T>(&self, what: &str) -> Option<T> {
        let found = match &self.node.value {
            Value::Null => "null".into(),
            Value::Bool(flag) => flag.to_string(),
            Value::Integer(number) => number.to_string(),
            Value::Float(number) => format!("{number:?}"),
            Value::Text(text) => format!("\"{text:.80}\""),
            Value::List(items) if items.is_empty() => "an empty list".into(),
            Value::List(_) => "a list".into(),
            Value::Table(_) => "an object".into(),
        };
        self.fault(format!("expected {what}, got {found}"))
    }

    fn child(&self, key: &str, node: &'a Node) -> Self {
        Self { node, place: self.place.child(key).at_line(node.line), findings: self.findings }
    }

    pub fn object(&self) -> Option<&'a [(String, Node)]> {
        match &self.node.value {
            Value::Table(entries) => Some(entries),
            _ => self.expected("an object"),
        }
    }

    pub fn get(&self, key: &str) -> Option<Self> {
        let Value::Table(entries) = &self.node.value else { return None };
        entries.iter().find(|entry| entry.0 == key).map(|(_, node)| self.child(key, node))
    }

    pub fn not_null(&self, key: &str) -> Option<Self> {
        self.get(key).filter(|field| field.node.value != Value::Null)
    }

    pub fn required<T>(&self, key: &str, read: impl FnOnce(&Self) -> Option<T>) -> Option<T> {
        read(&self.get(key).or_else(|| self.findings.fault(&self.place.child(key), "is missing"))?)
    }

    /// For a key that may be absent, but not null.
    pub fn optional<T>(&self, key: &str, read: impl FnOnce(&Self) -> Option<T>) -> Option<T> {
        read(&self.get(key)?)
    }

    /// For a key that may be absent or null.
    pub fn nullable<T>(&self, key: &str, read: impl FnOnce(&Self) -> Option<T>) -> Option<T> {
        read(&self.not_null(key)?)
    }

    pub fn entries<T>(
        &self,
        mut read: impl FnMut(&str, &Self) -> Option<T>,
    ) -> Option<Vec<(String, T)>> {
        all(self.object()?.iter().map(|(key, node)| match key.as_str() {
            "" => self.fault("has an empty key"),
            _ => Some((key.clone(), read(key, &self.child(key, node))?)),
        }))
    }

    pub fn items<T>(&self, mut read: impl FnMut(&Self) -> Option<T>) -> Option<Vec<T>> {
        let Value::List(items) = &self.node.value else { return self.expected("a list") };
        all(items.iter().enumerate().map(|(index, node)| {
            let field = format!("{}[{index}]", self.place.field);
            let place = Place { field, ..self.place.at_line(node.line) };
            read(&Self { node, place, findings: self.findings })
        }))
    }

    pub fn some_items<T>(&self, read: impl FnMut(&Self) -> Option<T>) -> Option<Vec<T>> {
        let items = self.items(read)?;
        if items.is_empty() { self.expected("at least one item") } else { Some(items) }
    }

    pub fn text(&self) -> Option<String> {
        match &self.node.value {
            Value::Text(text) => Some(text.clone()),
            _ => self.expected("a string"),
        }
    }

    pub fn filled_text(&self) -> Option<String> {
        let text = self.text()?;
        if text.is_empty() { self.fault("is empty") } else { Some(text) }
    }

    pub fn one_of(&self, choices: &[&'static str]) -> Option<&'static str> {
        let is_it = |choice: &&str| matches!(&self.node.value, Value::Text(text) if text == choice);
        (choices.iter().copied().find(is_it))
            .or_else(|| self.expected(&format!("one of {}", choices.join(", "))))
    }

    pub fn flag(&self) -> Option<bool> {
        match self.node.value {
            Value::Bool(flag) => Some(flag),
            _ => self.expected("true or false"),
        }
    }

    /// flashinfer-bench also takes numbers in quotes, and writes "NaN" and "Infinity" so.
    pub fn number(&self) -> Option<Number> {
        match &self.node.value {
            Value::Integer(number) => Some(Number::Whole(*number)),
            Value::Float(number) => Some(Number::Real(*number)),
            Value::Text(text) => (text.parse().ok().map(Number::Whole))
                .or(text.parse().ok().map(Number::Real))
                .or_else(|| self.expected("a number")),
            _ => self.expected("a number"),
        }
    }

    pub fn size(&self) -> Option<u64> {
        match self.number()? {
            Number::Whole(size) if size >= 0 => Some(size as u64),
            Number::Real(size) if size.fract() == 0.0 && (0.0..1e15).contains(&size) => {
                Some(size as u64)
            }
            _ => self.expected("a whole number that is not negative"),
        }
    }

    pub fn float(&self) -> Option<f64> {
        Some(match self.number()? {
            Number::Whole(number) => number as f64,
            Number::Real(number) => number,
        })
    }
}

pub enum Number {
    Whole(i64),
    Real(f64),
}

/// Unlike `collect`, this goes on after a fault, to find the others.
fn all<T>(values: impl Iterator<Item = Option<T>>) -> Option<Vec<T>> {
    let values: Vec<_> = values.collect();
    values.into_iter().collect()
}

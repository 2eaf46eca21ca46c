//! The syntax tree of a PTX module.

use std::collections::HashMap;

#[derive(Default)]
pub struct Module<'a> {
    pub target: &'a str,
    pub entries: Vec<Entry<'a>>,
    pub variables: Vec<Variable<'a>>,
    pub files: HashMap<i64, &'a str>,
}

#[derive(Default)]
pub struct Entry<'a> {
    pub name: &'a str,
    pub variables: Vec<Variable<'a>>,
    /// Directives such as `.maxntid`, with their numbers.
    pub attributes: HashMap<&'a str, Vec<i64>>,
    /// The first is the body; the others are the `{ }` blocks of inline assembly.
    pub scopes: Vec<Scope<'a>>,
    pub statements: Vec<Statement<'a>>,
    pub locations: Vec<Location>,
}

#[derive(Clone)]
pub struct Variable<'a> {
    pub name: &'a str,
    /// The state space, such as `.shared`.
    pub space: &'a str,
    pub alignment: usize,
    /// `None` for an array without a length.
    pub bytes: Option<usize>,
    pub initial: Vec<u8>,
}

#[derive(Default)]
pub struct Scope<'a> {
    pub parent: Option<usize>,
    /// The width in bits of each single register.
    pub registers: HashMap<&'a str, u32>,
    /// The width in bits of each numbered family, such as `%r<9>`, by its prefix.
    pub register_families: HashMap<&'a str, u32>,
    /// The statement that follows each label.
    pub labels: HashMap<&'a str, usize>,
    pub branch_tables: HashMap<&'a str, Vec<&'a str>>,
}

pub struct Statement<'a> {
    pub guard: Option<Operand<'a>>,
    /// The name with its modifiers, such as `ld.global.f32`.
    pub opcode: &'a str,
    pub operands: Vec<Operand<'a>>,
    pub scope: usize,
    pub line: usize,
    pub location: Option<usize>,
}

/// A line of the C++ source.
pub struct Location {
    pub file: i64,
    pub line: i64,
    pub inlined_at: Option<usize>,
}

#[derive(Clone, Debug)]
pub enum Operand<'a> {
    Name(&'a str),
    /// `!p`
    Negated(&'a str),
    /// An integer, or the bits of a `0f` literal.
    Bits(i64),
    Decimal(f64),
    /// `{a, b}`
    Vector(Vec<Operand<'a>>),
    /// `a|p`
    Pair(Box<[Operand<'a>; 2]>),
    /// `[base + offset]` or `[base, {coordinates}]`
    Address {
        base: Box<Operand<'a>>,
        offset: i64,
        coordinates: Vec<Operand<'a>>,
    },
}

//! A recursive-descent parser for the PTX that NVRTC writes.

use std::collections::HashMap;

use super::lexer::{Token, tokenize};
use super::syntax::{Entry, Location, Module, Operand, Scope, Statement, Variable};
use crate::fault::{Result, bail, ensure, fault};

pub fn parse(source: &str) -> Result<Module<'_>> {
    let mut parser = Parser { tokens: tokenize(source), position: 0 };
    parser.module().map_err(|fault| {
        let line = parser.tokens[parser.position.saturating_sub(1)].line;
        let text = source.lines().nth(line - 1).unwrap_or_default().trim();
        fault.with_note(format_args!("at PTX line {line}: {text}"))
    })
}

struct Parser<'a> {
    tokens: Vec<Token<'a>>,
    position: usize,
}

impl<'a> Parser<'a> {
    fn peek(&self) -> &'a str {
        self.tokens.get(self.position).map_or("", |token| token.text)
    }

    fn next(&mut self) -> Result<&'a str> {
        let text = self.peek();
        ensure!(!text.is_empty(), Unsupported, "the module ends early");
        self.position += 1;
        Ok(text)
    }

    fn accept(&mut self, text: &str) -> bool {
        let found = self.peek() == text;
        self.position += usize::from(found);
        found
    }

    fn expect(&mut self, text: &str) -> Result<()> {
        let found = self.next()?;
        ensure!(found == text, Unsupported, "expected `{text}`, found `{found}`");
        Ok(())
    }

    fn line(&self) -> usize {
        self.tokens[self.position - 1].line
    }

    fn skip_line(&mut self) {
        let line = self.line();
        while self.tokens.get(self.position).is_some_and(|token| token.line == line) {
            self.position += 1;
        }
    }

    fn skip_past(&mut self, end: &str) -> Result<()> {
        while self.next()? != end {}
        Ok(())
    }

    fn list<T>(&mut self, end: &str, item: fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.accept(end) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn integer(&mut self) -> Result<i64> {
        match self.operand()? {
            Operand::Bits(value) => Ok(value),
            other => bail!(Unsupported, "expected an integer, found {other:?}"),
        }
    }

    fn module(&mut self) -> Result<Module<'a>> {
        let mut module = Module::default();
        while !self.peek().is_empty() {
            match self.next()? {
                ".version" | ".address_size" => self.skip_line(),
                ".target" => {
                    module.target = self.next()?;
                    self.skip_line();
                }
                ".file" => {
                    let index = self.integer()?;
                    module.files.insert(index, self.next()?.trim_matches('"'));
                    self.skip_line();
                }
                ".section" => self.skip_past("}")?,
                ".visible" | ".extern" | ".weak" => {}
                ".entry" => module.entries.push(self.entry()?),
                ".func" => bail!(Unsupported, "a function that was not inlined"),
                space @ (".shared" | ".global" | ".const") => {
                    module.variables.push(self.variable(space)?);
                    self.expect(";")?;
                }
                other => bail!(Unsupported, "unknown directive `{other}`"),
            }
        }
        Ok(module)
    }

    fn variable(&mut self, space: &'a str) -> Result<Variable<'a>> {
        let (mut alignment, mut element) = (0, 0);
        while self.peek().starts_with('.') {
            match self.next()? {
                ".align" => alignment = self.integer()? as usize,
                // What follows describes the pointee, not the parameter.
                ".ptr" => {
                    self.accept(".global");
                    if self.accept(".align") {
                        self.integer()?;
                    }
                }
                ty => element = type_bits(ty)? as usize / 8,
            }
        }
        let name = self.next()?;
        let mut bytes = Some(element);
        if self.accept("[") {
            bytes = self.list("]", Self::integer)?.first().map(|&count| count as usize * element);
        }
        let mut values = Vec::new();
        if self.accept("=") {
            values = match self.accept("{") {
                true => self.list("}", Self::integer)?,
                false => vec![self.integer()?],
            };
        }
        let initial = values.iter().flat_map(|v| v.to_le_bytes().into_iter().take(element));
        let alignment = alignment.max(element);
        Ok(Variable { name, space, alignment, bytes, initial: initial.collect() })
    }

    fn entry(&mut self) -> Result<Entry<'a>> {
        let mut entry = Entry { name: self.next()?, ..Entry::default() };
        self.expect("(")?;
        entry.variables = self.list(")", |parser| {
            parser.expect(".param")?;
            parser.variable(".param")
        })?;
        while !self.accept("{") {
            let name = self.next()?;
            let mut numbers = Vec::new();
            while self.peek().starts_with(|first: char| first.is_ascii_digit()) {
                numbers.push(self.integer()?);
                self.accept(",");
            }
            entry.attributes.insert(name, numbers);
        }
        self.body(&mut entry)?;
        Ok(entry)
    }

    fn body(&mut self, entry: &mut Entry<'a>) -> Result<()> {
        entry.scopes.push(Scope::default());
        let mut scope = 0;
        let mut known_locations = HashMap::new();
        loop {
            match self.next()? {
                "{" => {
                    entry.scopes.push(Scope { parent: Some(scope), ..Scope::default() });
                    scope = entry.scopes.len() - 1;
                }
                "}" => match entry.scopes[scope].parent {
                    Some(parent) => scope = parent,
                    None => return Ok(()),
                },
                ";" => {}
                ".pragma" => self.skip_past(";")?,
                ".loc" => self.location(&mut entry.locations, &mut known_locations)?,
                ".reg" => {
                    let ty = self.next()?;
                    self.registers(ty, &mut entry.scopes[scope])?;
                }
                word if word.starts_with(".reg.") => {
                    self.registers(&word[".reg".len()..], &mut entry.scopes[scope])?;
                }
                space @ (".shared" | ".local") => entry.variables.push(self.variable(space)?),
                label if self.accept(":") => {
                    if self.accept(".branchtargets") {
                        let targets = self.list(";", Self::next)?;
                        entry.scopes[scope].branch_tables.insert(label, targets);
                    } else {
                        entry.scopes[scope].labels.insert(label, entry.statements.len());
                    }
                }
                first => {
                    let line = self.line();
                    let (guard, opcode) = match first {
                        "@" => (Some(self.operand()?), self.next()?),
                        _ => (None, first),
                    };
                    let operands = self.list(";", Self::operand)?;
                    let location = entry.locations.len().checked_sub(1);
                    let statement = Statement { guard, opcode, operands, scope, line, location };
                    entry.statements.push(statement);
                }
            }
        }
    }

    /// `inlined_at` names an earlier `.loc` by its position, which `known` maps to its index.
    fn location(
        &mut self,
        locations: &mut Vec<Location>,
        known: &mut HashMap<[i64; 3], usize>,
    ) -> Result<()> {
        let position = [self.integer()?, self.integer()?, self.integer()?];
        let mut inlined_at = None;
        if self.accept(",") {
            self.skip_past("inlined_at")?;
            inlined_at = known.get(&[self.integer()?, self.integer()?, self.integer()?]).copied();
        }
        known.insert(position, locations.len());
        locations.push(Location { file: position[0], line: position[1], inlined_at });
        Ok(())
    }

    fn registers(&mut self, ty: &str, scope: &mut Scope<'a>) -> Result<()> {
        let bits = type_bits(ty)?;
        loop {
            let name = self.next()?;
            if self.accept("<") {
                self.skip_past(">")?;
                scope.register_families.insert(name, bits);
            } else {
                scope.registers.insert(name, bits);
            }
            if !self.accept(",") {
                return self.expect(";");
            }
        }
    }

    fn operand(&mut self) -> Result<Operand<'a>> {
        Ok(match self.next()? {
            "{" => Operand::Vector(self.list("}", Self::operand)?),
            "!" => Operand::Negated(self.next()?),
            "[" => self.address()?,
            "-" => match self.operand()? {
                Operand::Bits(value) => Operand::Bits(value.wrapping_neg()),
                Operand::Decimal(value) => Operand::Decimal(-value),
                other => bail!(Unsupported, "cannot negate {other:?}"),
            },
            word if word.starts_with(|first: char| first.is_ascii_digit()) => {
                literal(word).ok_or_else(|| fault!(Unsupported, "unknown literal `{word}`"))?
            }
            name if self.accept("|") => {
                Operand::Pair(Box::new([Operand::Name(name), self.operand()?]))
            }
            name => Operand::Name(name),
        })
    }

    fn address(&mut self) -> Result<Operand<'a>> {
        let base = Box::new(self.operand()?);
        let mut offset = 0;
        while self.accept("+") || self.peek() == "-" {
            offset += self.integer()?;
        }
        let mut coordinates = Vec::new();
        if self.accept(",") {
            self.expect("{")?;
            coordinates = self.list("}", Self::operand)?;
        }
        self.expect("]")?;
        Ok(Operand::Address { base, offset, coordinates })
    }
}

fn literal(word: &str) -> Option<Operand<'static>> {
    if word.contains('.') {
        return word.parse().ok().map(Operand::Decimal);
    }
    let word = word.trim_end_matches('U');
    let bits = match word.split_at_checked(2) {
        Some(("0x" | "0X" | "0f" | "0F", digits)) => u64::from_str_radix(digits, 16),
        Some(("0b", digits)) => u64::from_str_radix(digits, 2),
        _ if word.starts_with('0') => u64::from_str_radix(word, 8),
        _ => word.parse(),
    };
    bits.ok().map(|bits| Operand::Bits(bits as i64))
}

fn type_bits(ty: &str) -> Result<u32> {
    Ok(match ty {
        ".pred" => 1,
        ".b8" | ".u8" | ".s8" => 8,
        ".b16" | ".u16" | ".s16" | ".f16" => 16,
        ".b32" | ".u32" | ".s32" | ".f32" | ".f16x2" => 32,
        ".b64" | ".u64" | ".s64" | ".f64" => 64,
        _ => bail!(Unsupported, "unknown type `{ty}`"),
    })
}

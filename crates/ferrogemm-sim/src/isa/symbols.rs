//! Resolves a kernel's names, and gives register rows only to those that it uses.

use std::collections::HashMap;

use crate::fault::{Result, fault};
use crate::machine::registers::{Destination, Slot};
use crate::machine::special::Preset;
use crate::ptx::Scope;

pub struct Symbols<'a> {
    scopes: &'a [Scope<'a>],
    variables: HashMap<&'a str, Preset>,
    /// By the scope that declares them and their name.
    registers: HashMap<(usize, String), Slot>,
    constants: HashMap<u64, Slot>,
    named_presets: HashMap<String, Slot>,
    presets: Vec<(Slot, Preset)>,
    rows: Slot,
}

impl<'a> Symbols<'a> {
    /// Receives what is written to `_`.
    pub const SINK: Destination = Destination { slot: 0, wide: false };

    pub fn new(scopes: &'a [Scope<'a>], variables: HashMap<&'a str, Preset>) -> Self {
        Self {
            scopes,
            variables,
            registers: HashMap::new(),
            constants: HashMap::new(),
            named_presets: HashMap::new(),
            presets: Vec::new(),
            rows: 1,
        }
    }

    /// The number of rows, and the values that some of them start with.
    pub fn finish(self) -> (usize, Vec<(Slot, Preset)>) {
        (self.rows as usize, self.presets)
    }

    fn enclosing(&self, scope: usize) -> impl Iterator<Item = (usize, &'a Scope<'a>)> + use<'a> {
        let scopes = self.scopes;
        std::iter::successors(Some(scope), move |&at| scopes[at].parent)
            .map(move |at| (at, &scopes[at]))
    }

    /// The scope that declares a register, and its width in bits.
    pub fn declaration(&self, scope: usize, name: &str) -> Option<(usize, u32)> {
        let family = name.trim_end_matches(|last: char| last.is_ascii_digit());
        self.enclosing(scope).find_map(|(at, scope)| {
            Some((at, *scope.registers.get(name).or(scope.register_families.get(family))?))
        })
    }

    pub fn register(&mut self, scope: usize, name: &str) -> Option<Destination> {
        let (owner, bits) = self.declaration(scope, name)?;
        let wide = bits == 64;
        let slot = *self.registers.entry((owner, name.to_owned())).or_insert(self.rows);
        self.rows = self.rows.max(slot + 1 + u32::from(wide));
        Some(Destination { slot, wide })
    }

    fn add_preset(&mut self, preset: Preset) -> Slot {
        self.presets.push((self.rows, preset));
        self.rows += 2;
        self.rows - 2
    }

    pub fn constant(&mut self, value: u64) -> Slot {
        let known = self.constants.get(&value).copied();
        let slot = known.unwrap_or_else(|| self.add_preset(Preset::Constant(value)));
        self.constants.insert(value, slot);
        slot
    }

    /// A special register, or the address of a variable.
    pub fn preset(&mut self, name: &str) -> Result<Slot> {
        if let Some(&slot) = self.named_presets.get(name) {
            return Ok(slot);
        }
        let preset = self.variables.get(name).copied().or_else(|| Preset::special_register(name));
        let slot =
            self.add_preset(preset.ok_or_else(|| fault!(Unsupported, "unknown name `{name}`"))?);
        self.named_presets.insert(name.to_owned(), slot);
        Ok(slot)
    }

    pub fn label(&self, scope: usize, name: &str) -> Result<usize> {
        let target = self.enclosing(scope).find_map(|(_, scope)| scope.labels.get(name).copied());
        target.ok_or_else(|| fault!(Unsupported, "unknown label `{name}`"))
    }

    pub fn branch_table(&self, scope: usize, name: &str) -> Result<Vec<usize>> {
        let table = self.enclosing(scope).find_map(|(_, scope)| scope.branch_tables.get(name));
        let table = table.ok_or_else(|| fault!(Unsupported, "unknown branch table `{name}`"))?;
        table.iter().map(|label| self.label(scope, label)).collect()
    }
}

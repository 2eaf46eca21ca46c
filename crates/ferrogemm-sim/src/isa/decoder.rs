//! Hands an instruction its modifiers and operands, and checks that it took them all.

use std::array::from_fn;

use super::{Instruction, Op, Symbols, Type, effect};
use crate::causality::{Scope, Semantics};
use crate::fault::{Result, bail, ensure, fault};
use crate::machine::context::{Address, Space};
use crate::machine::registers::{Destination, Slot, Source};
use crate::number::{Format, Rounding};
use crate::ptx::{Operand, Statement};

pub struct Decoder<'a, 'b> {
    pub name: &'a str,
    statement: &'a Statement<'a>,
    modifiers: Vec<&'a str>,
    operands: &'a [Operand<'a>],
    symbols: &'a mut Symbols<'b>,
    reads: Vec<Slot>,
    writes: Vec<Slot>,
}

impl<'a, 'b> Decoder<'a, 'b> {
    pub fn new(
        statement: &'a Statement<'a>,
        name_length: usize,
        symbols: &'a mut Symbols<'b>,
    ) -> Self {
        let (name, modifiers) = statement.opcode.split_at(name_length);
        let modifiers = modifiers.split('.').skip(1).collect();
        let operands = &statement.operands;
        Self {
            name,
            statement,
            modifiers,
            operands,
            symbols,
            reads: Vec::new(),
            writes: Vec::new(),
        }
    }

    pub fn finish(mut self, execute: Op) -> Result<Instruction> {
        if let Some(modifier) = self.modifiers.first() {
            bail!(Unsupported, "unknown modifier `.{modifier}` of `{}`", self.name);
        }
        ensure!(self.operands.is_empty(), Unsupported, "`{}` has too many operands", self.name);
        let guard = self.statement.guard.as_ref();
        let guard = guard.map(|guard| self.resolve_source(guard, Type::Predicate)).transpose()?;
        Ok(Instruction { guard, execute, reads: self.reads, writes: self.writes })
    }

    /// Takes the first modifier that `parse` knows.
    pub fn modifier<T>(&mut self, parse: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let (at, value) =
            self.modifiers.iter().enumerate().find_map(|(at, name)| Some((at, parse(name)?)))?;
        self.modifiers.remove(at);
        Some(value)
    }

    pub fn any_of(&mut self, names: &[&str]) -> Option<&'a str> {
        self.modifier(|name| names.contains(&name).then_some(name))
    }

    pub fn one_of(&mut self, names: &[&str]) -> Result<&'a str> {
        self.any_of(names)
            .ok_or_else(|| fault!(Unsupported, "`{}` needs one of {names:?}", self.name))
    }

    pub fn flag(&mut self, name: &str) -> bool {
        self.any_of(&[name]).is_some()
    }

    pub fn ty(&mut self) -> Result<Type> {
        self.modifier(Type::parse)
            .ok_or_else(|| fault!(Unsupported, "`{}` lacks a known type", self.statement.opcode))
    }

    pub fn float_type(&mut self) -> Result<(Format, u32)> {
        match self.ty()? {
            Type::Float(format, count) => Ok((format, count)),
            other => bail!(Unsupported, "`{}` of {other:?}", self.name),
        }
    }

    /// `.rn` and its kin, each followed by `suffix`.
    pub fn rounding(&mut self, suffix: &str) -> Option<Rounding> {
        self.modifier(|name| match name.strip_suffix(suffix)? {
            "rn" => Some(Rounding::NearestEven),
            "rna" => Some(Rounding::NearestAway),
            "rz" => Some(Rounding::TowardZero),
            "rm" => Some(Rounding::Down),
            "rp" => Some(Rounding::Up),
            _ => None,
        })
    }

    pub fn space(&mut self) -> Space {
        let space = self.modifier(|name| match name {
            "global" | "const" => Some(Space::Global),
            "shared" | "shared::cta" => Some(Space::Shared),
            "shared::cluster" => Some(Space::ClusterShared),
            "local" => Some(Space::Local),
            "param" | "param::entry" => Some(Space::Param),
            _ => None,
        });
        space.unwrap_or(Space::Generic)
    }

    pub fn scope(&mut self) -> Option<Scope> {
        let name = self.any_of(&["cta", "cluster", "gpu", "gl", "sys"])?;
        Some(if name == "cta" { Scope::Block } else { Scope::Cluster })
    }

    /// Takes the semantics of an arrival or a wait, which has `order` unless it is relaxed.
    pub fn semantics(&mut self, order: &str, usual_scope: Scope) -> Semantics {
        let is_relaxed = self.any_of(&[order, "relaxed"]) == Some("relaxed");
        Semantics { is_relaxed, scope: self.scope().unwrap_or(usual_scope) }
    }

    /// Takes the memory order and scope of an access, which orders nothing else here.
    /// Returns whether there were any, as there are in a load that polls.
    pub fn ordering(&mut self) -> bool {
        let order = self.any_of(&["volatile", "relaxed", "acquire", "release", "acq_rel", "sc"]);
        self.scope();
        self.flag("weak");
        order.is_some()
    }

    /// Takes cache hints. Call it last, since a cache policy is the last operand.
    pub fn cache_hints(&mut self) -> Result<()> {
        self.any_of(&["ca", "cg", "cs", "lu", "cv", "wb", "wt"]);
        self.any_of(&[
            "L1::evict_normal",
            "L1::evict_unchanged",
            "L1::evict_first",
            "L1::evict_last",
            "L1::no_allocate",
        ]);
        self.any_of(&["L2::64B", "L2::128B", "L2::256B"]);
        if self.flag("L2::cache_hint") {
            self.source(Type::U64)?;
        }
        Ok(())
    }

    pub fn peek(&self, ahead: usize) -> Option<&'a Operand<'a>> {
        self.operands.get(ahead)
    }

    pub fn is_predicate(&self, operand: &Operand) -> bool {
        let (Operand::Name(name) | Operand::Negated(name)) = operand else { return false };
        self.symbols.declaration(self.statement.scope, name).is_some_and(|(_, bits)| bits == 1)
    }

    pub fn operand(&mut self) -> Result<&'a Operand<'a>> {
        self.operands
            .split_off_first()
            .ok_or_else(|| fault!(Unsupported, "`{}` lacks an operand", self.name))
    }

    /// The elements of a vector operand. A scalar counts as a vector of one.
    fn elements(&mut self) -> Result<&'a [Operand<'a>]> {
        Ok(match self.operand()? {
            Operand::Vector(elements) => elements,
            Operand::Pair(pair) => &pair[..],
            scalar => std::slice::from_ref(scalar),
        })
    }

    fn resolve_source(&mut self, operand: &Operand, ty: Type) -> Result<Source> {
        let slot = match *operand {
            Operand::Name(name) | Operand::Negated(name) => {
                match self.symbols.register(self.statement.scope, name) {
                    Some(register) if register.wide || ty.bits() < 64 => register.slot,
                    Some(_) => bail!(Unsupported, "`{name}` is not a 64-bit register"),
                    None => self.symbols.preset(name)?,
                }
            }
            Operand::Bits(bits) => self.symbols.constant(bits as u64),
            Operand::Decimal(value) if ty == Type::F32 => {
                self.symbols.constant((value as f32).to_bits().into())
            }
            _ => bail!(Unsupported, "expected a value, found {operand:?}"),
        };
        self.reads.push(slot);
        Ok(Source { slot, ty, negated: matches!(operand, Operand::Negated(_)) })
    }

    fn resolve_destination(&mut self, operand: &Operand) -> Result<Destination> {
        let register = match *operand {
            Operand::Name("_") => Some(Symbols::SINK),
            Operand::Name(name) => self.symbols.register(self.statement.scope, name),
            _ => None,
        };
        let register = register
            .ok_or_else(|| fault!(Unsupported, "expected a register, found {operand:?}"))?;
        self.writes.push(register.slot);
        Ok(register)
    }

    pub fn source(&mut self, ty: Type) -> Result<Source> {
        let operand = self.operand()?;
        self.resolve_source(operand, ty)
    }

    /// The next operand, or `default` if there is none.
    pub fn source_or(&mut self, ty: Type, default: i64) -> Result<Source> {
        let operand = self.operands.split_off_first();
        self.resolve_source(operand.unwrap_or(&Operand::Bits(default)), ty)
    }

    pub fn constant(&mut self, ty: Type, value: i64) -> Result<Source> {
        self.resolve_source(&Operand::Bits(value), ty)
    }

    pub fn sources(&mut self, ty: Type) -> Result<Vec<Source>> {
        self.elements()?.iter().map(|element| self.resolve_source(element, ty)).collect()
    }

    pub fn destination(&mut self) -> Result<Destination> {
        let operand = self.operand()?;
        self.resolve_destination(operand)
    }

    pub fn destinations(&mut self) -> Result<Vec<Destination>> {
        self.elements()?.iter().map(|element| self.resolve_destination(element)).collect()
    }

    /// `a|b`, where the second is optional.
    pub fn destination_pair(&mut self) -> Result<(Destination, Option<Destination>)> {
        let pair = self.destinations()?;
        Ok((pair[0], pair.get(1).copied()))
    }

    pub fn immediate(&mut self) -> Result<i64> {
        match self.operand()? {
            Operand::Bits(value) => Ok(*value),
            other => bail!(Unsupported, "expected an integer, found {other:?}"),
        }
    }

    fn label_name(&mut self) -> Result<&'a str> {
        match self.operand()? {
            Operand::Name(name) => Ok(name),
            other => bail!(Unsupported, "expected a label, found {other:?}"),
        }
    }

    pub fn label(&mut self) -> Result<usize> {
        let name = self.label_name()?;
        self.symbols.label(self.statement.scope, name)
    }

    pub fn branch_table(&mut self) -> Result<Vec<usize>> {
        let name = self.label_name()?;
        self.symbols.branch_table(self.statement.scope, name)
    }

    pub fn address(&mut self, space: Space) -> Result<Address> {
        self.tensor_address(space, 0).map(|(address, _)| address)
    }

    /// `[map, {coordinates}]`
    pub fn tensor_address(&mut self, space: Space, rank: usize) -> Result<(Address, Vec<Source>)> {
        let Operand::Address { base, offset, coordinates } = self.operand()? else {
            bail!(Unsupported, "`{}` lacks an address", self.name);
        };
        ensure!(coordinates.len() == rank, Unsupported, "expected {rank} coordinates");
        let ty =
            if matches!(space, Space::Generic | Space::Global) { Type::U64 } else { Type::U32 };
        let address = Address { space, base: self.resolve_source(base, ty)?, offset: *offset };
        let coordinates =
            coordinates.iter().map(|coordinate| self.resolve_source(coordinate, Type::S32));
        Ok((address, coordinates.collect::<Result<_>>()?))
    }

    /// Leaves it to the instruction to check its operands so far against wgmmas in flight.
    pub fn manage_claims(&mut self) {
        self.reads.clear();
        self.writes.clear();
    }

    /// Takes a destination and one source for each of `types`.
    pub fn lanewise_operands<const N: usize>(
        &mut self,
        types: [Type; N],
    ) -> Result<(Destination, [Source; N])> {
        let destination = self.destination()?;
        let sources: Vec<Source> =
            types.iter().map(|&ty| self.source(ty)).collect::<Result<_>>()?;
        Ok((destination, from_fn(|at| sources[at])))
    }

    /// An instruction that applies `function` in each lane. It sees its operands extended to 64
    /// bits, and is also called for inactive lanes, so it must not panic on any value.
    pub fn lanewise<const N: usize>(
        &mut self,
        types: [Type; N],
        function: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
    ) -> Result<Op> {
        let (destination, sources) = self.lanewise_operands(types)?;
        effect(move |context| {
            let inputs = sources.map(|source| context.read(source));
            context.write(destination, &from_fn(|lane| function(from_fn(|at| inputs[at][lane]))));
            Ok(())
        })
    }
}

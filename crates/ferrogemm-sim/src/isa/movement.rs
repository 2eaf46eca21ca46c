//! Moves between registers, and conversions of addresses.

use std::array::from_fn;

use super::{Decoder, Op, Type, effect};
use crate::fault::Result;
use crate::machine::context::Space;
use crate::ptx::Operand;
use crate::units::tensor_core::Work;

pub fn mov(d: &mut Decoder) -> Result<Op> {
    let ty = d.ty()?;
    match (d.peek(0), d.peek(1)) {
        (Some(Operand::Vector(parts)), _) => unpack(d, ty, ty.bits() / parts.len() as u32),
        (_, Some(Operand::Vector(parts))) => pack(d, ty.bits() / parts.len() as u32),
        (_, Some(Operand::Name("%clock" | "%clock64" | "%globaltimer"))) => read_clock(d),
        _ if ty.bits() == 32 => copy_row(d, ty),
        _ => d.lanewise([ty], |[a]| a),
    }
}

fn unpack(d: &mut Decoder, ty: Type, width: u32) -> Result<Op> {
    let (parts, whole) = (d.destinations()?, d.source(ty)?);
    effect(move |context| {
        let whole = context.read(whole);
        for (at, &part) in (0..).zip(&parts) {
            context.write(part, &whole.map(|value| value >> (at * width)));
        }
        Ok(())
    })
}

fn pack(d: &mut Decoder, width: u32) -> Result<Op> {
    let (whole, parts) = (d.destination()?, d.sources(Type::Unsigned(width))?);
    effect(move |context| {
        let packed = (0..).zip(&parts).fold([0; 32], |packed, (at, &part)| {
            let part = context.read(part);
            from_fn(|lane| packed[lane] | part[lane] << (at * width))
        });
        context.write(whole, &packed);
        Ok(())
    })
}

/// Time is not modelled. The count of instructions only keeps clocks moving forward.
fn read_clock(d: &mut Decoder) -> Result<Op> {
    let result = d.destination()?;
    d.operand()?;
    effect(move |context| {
        context.write(result, &[context.warp.executed; 32]);
        Ok(())
    })
}

fn copy_row(d: &mut Decoder, ty: Type) -> Result<Op> {
    let (to, from) = (d.destination()?.slot, d.source(ty)?.slot);
    d.manage_claims();
    effect(move |context| {
        let (lanes, warp) = (context.active, context.warp.index);
        let registers = &mut context.warp.registers;
        if let Some(group) = registers.group_delaying_copy(from, to) {
            registers.claim(group, &[from], &[to]);
            context.block().wgmma[warp].push(group, Work::Move { from, to, lanes });
        } else {
            registers.check_unclaimed(&[], &[to])?;
            registers.set_row(to, lanes, &{ *registers.row(from) });
        }
        Ok(())
    })
}

pub fn cvta(d: &mut Decoder) -> Result<Op> {
    let (to_space, window) = (d.flag("to"), d.space().window());
    d.one_of(&["u64"])?;
    let shift = if to_space { window.wrapping_neg() } else { window };
    d.lanewise([Type::U64], move |[address]| address.wrapping_add(shift))
}

pub fn mapa(d: &mut Decoder) -> Result<Op> {
    let (space, ty) = (d.space(), d.ty()?);
    let kept = if space == Space::Generic { !0xff00_0000 } else { 0xff_ffff };
    d.lanewise([ty, Type::U32], move |[address, rank]| address & kept | rank.min(0xff) << 24)
}

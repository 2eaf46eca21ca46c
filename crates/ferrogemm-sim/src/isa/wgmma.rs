//! The wgmma instructions.

use super::{Decoder, Op, Type, whole_warp};
use crate::causality::Use;
use crate::fault::{Result, bail, ensure, fault};
use crate::machine::context::Context;
use crate::machine::registers::Slot;
use crate::machine::wait::Wait;
use crate::machine::warp::Flow;
use crate::number::Format;
use crate::ptx::Operand;
use crate::units::tensor_core::{Product, Tile, Work};

/// N and K of `m64nNkK`.
fn shape(name: &str) -> Option<(usize, u32)> {
    let (n, k) = name.strip_prefix("m64n")?.split_once('k')?;
    Some((n.parse().ok()?, k.parse().ok()?))
}

fn first_warp_of_group(context: &Context) -> Result<usize> {
    let first = context.warp.index / 4 * 4;
    let whole =
        32 * (first + 4) <= context.launch.threads_per_block() && context.active == u32::MAX;
    ensure!(whole, Undefined, "wgmma needs a whole warpgroup of 128 threads");
    Ok(first)
}

pub fn mma(d: &mut Decoder) -> Result<Op> {
    let (columns, depth) =
        d.modifier(shape).ok_or_else(|| fault!(Unsupported, "unknown wgmma shape"))?;
    let (Type::F32, Type::Float(format, 1), b_type) = (d.ty()?, d.ty()?, d.ty()?) else {
        bail!(Unsupported, "wgmma other than of floats into f32");
    };
    let valid = b_type == Type::Float(format, 1) && depth * format.bits() == 256;
    ensure!(valid && columns % 8 == 0 && columns <= 256, Unsupported, "this wgmma shape and type");

    let accumulators: Vec<Slot> = d.destinations()?.iter().map(|register| register.slot).collect();
    ensure!(
        accumulators.len() == columns / 2,
        Unsupported,
        "expected {} accumulators",
        columns / 2
    );
    // Products may chain on the same accumulators without a wait between them.
    d.manage_claims();
    let from_registers = matches!(d.peek(0), Some(Operand::Vector(_)));
    let a = d.sources(if from_registers { Type::U32 } else { Type::U64 })?;
    let fragments: Vec<Slot> =
        a.iter().filter(|_| from_registers).map(|source| source.slot).collect();
    ensure!(!from_registers || fragments.len() == 4, Unsupported, "expected four registers of A");
    let (b, accumulate) = (d.source(Type::U64)?, d.source(Type::Predicate)?);
    let sign = (d.immediate()? * d.immediate()?) as f32;
    let can_transpose = matches!(format, Format::F16 | Format::Bf16);
    let a_mn_major = can_transpose && !from_registers && d.immediate()? == 1;
    let b_mn_major = can_transpose && d.immediate()? == 1;

    whole_warp(move |context| {
        let warp = context.warp.index;
        let first_row = 16 * (warp - first_warp_of_group(context)?);
        let block = &context.cluster.blocks[context.warp.rank];
        ensure!(block.wgmma[warp].has_fenced, Race, "a wgmma with no wgmma.fence before it");
        let a = match fragments[..] {
            [a0, a1, a2, a3] => {
                Tile::from_fragments([a0, a1, a2, a3].map(|slot| context.warp.registers.row(slot)))
            }
            _ => Tile::from_shared(
                &block.shared,
                context.read_uniform(a[0])?,
                a_mn_major,
                first_row,
                16,
            )?,
        };
        let b_descriptor = context.read_uniform(b)?;
        let product = Product {
            a,
            b: Tile::from_shared(&block.shared, b_descriptor, b_mn_major, 0, columns)?,
            b_descriptor,
            format,
            sign,
            accumulate: context.read_uniform(accumulate)? == 1,
            accumulators: accumulators.clone(),
        };
        let group = block.wgmma[warp].committed + 1;
        for tile in [&product.a, &product.b] {
            context.track_async(context.warp.rank, &tile.offsets, Use::Read)?;
        }
        context.warp.registers.claim(group, &fragments, &accumulators);
        context.block().wgmma[warp].push(group, Work::Product(Box::new(product)));
        Ok(Flow::Next)
    })
}

pub fn fence(_: &mut Decoder) -> Result<Op> {
    whole_warp(|context| {
        let warp = context.warp.index;
        context.block().wgmma[warp].has_fenced = true;
        Ok(Flow::Next)
    })
}

pub fn commit_group(_: &mut Decoder) -> Result<Op> {
    whole_warp(|context| {
        let warp = context.warp.index;
        context.block().wgmma[warp].committed += 1;
        Ok(Flow::Next)
    })
}

/// A wgmma is one operation of four warps, so one warp's wait ends the reads of all four.
pub fn wait_group(d: &mut Decoder) -> Result<Op> {
    let pending = d.immediate()? as u32;
    whole_warp(move |context| {
        let (rank, warp) = (context.warp.rank, context.warp.index);
        let group = context.block().wgmma[warp].committed.saturating_sub(pending);
        if group <= context.warp.registers.retired() {
            return Ok(Flow::Next);
        }
        let first_warp = first_warp_of_group(context)?;
        let wait = Wait::Warpgroup { rank, first_warp, group };
        if !wait.is_over(context.cluster) {
            return Ok(Flow::Sleep(wait));
        }
        // The producer gets a chance to refill a stage that was released too early.
        context.warp.is_resuming = !context.warp.is_resuming;
        if context.warp.is_resuming {
            return Ok(Flow::Linger);
        }
        let block = &mut context.cluster.blocks[rank];
        for queue in &mut block.wgmma[first_warp..first_warp + 4] {
            queue.finish_reading(group, &block.shared)?;
        }
        block.wgmma[warp].retire(group, &mut context.warp.registers, &mut block.tile_cache);
        Ok(Flow::Next)
    })
}

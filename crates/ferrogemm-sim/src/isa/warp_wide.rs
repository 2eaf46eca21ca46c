//! Instructions in which the lanes of a warp exchange values.

use std::array::from_fn;

use super::atomic::combiner;
use super::{Decoder, Op, Type, effect};
use crate::fault::{Result, ensure, fault};
use crate::machine::context::Context;
use crate::machine::registers::{Lanes, lanes};
use crate::machine::warp::Flow;

/// Takes the member mask, and runs `exchange` once the members have met. It gets, for each lane,
/// the members that take part.
fn collective(
    d: &mut Decoder,
    exchange: impl Fn(&mut Context, [u32; 32]) + Send + Sync + 'static,
) -> Result<Op> {
    let mask = d.source(Type::U32)?;
    Ok(Box::new(move |context| {
        let masks = context.read(mask).map(|mask| mask as u32);
        let mut everyone = 0;
        for lane in context.lanes() {
            ensure!(
                (masks[lane] >> lane) & 1 == 1,
                Undefined,
                "lane {lane} is not in its own member mask"
            );
            everyone |= masks[lane];
        }
        if let Some(sleep) = context.gather(everyone) {
            return Ok(sleep);
        }
        let skipping = everyone & context.present & !context.active;
        ensure!(
            skipping == 0,
            Undefined,
            "members {skipping:#x} skip an instruction that waits for them"
        );
        exchange(context, masks.map(|mask| mask & context.active));
        Ok(Flow::Next)
    }))
}

fn lanes_where(members: u32, holds: impl Fn(usize) -> bool) -> u32 {
    lanes(members).filter(|&lane| holds(lane)).fold(0, |mask, lane| mask | 1 << lane)
}

pub fn shfl(d: &mut Decoder) -> Result<Op> {
    // The source lane, from the lane, the offset and the first lane of the segment.
    let mode = d.one_of(&["up", "down", "bfly", "idx"])?;
    let pick: fn(i64, i64, i64) -> i64 = match mode {
        "up" => |lane, offset, _| lane - offset,
        "down" => |lane, offset, _| lane + offset,
        "bfly" => |lane, offset, _| lane ^ offset,
        _ => |lane, index, segment| lane & segment | index & !segment,
    };
    let upward = mode == "up";
    d.one_of(&["b32"])?;
    let (result, in_range) = d.destination_pair()?;
    let sources = [d.source(Type::U32)?, d.source(Type::U32)?, d.source(Type::U32)?];
    collective(d, move |context, members| {
        let [values, offsets, controls] = sources.map(|source| context.read(source));
        let origins: [Option<usize>; 32] = from_fn(|lane| {
            let (clamp, segment) = (controls[lane] as i64 & 31, (controls[lane] as i64 >> 8) & 31);
            let bound = lane as i64 & segment | clamp & !segment;
            let origin = pick(lane as i64, offsets[lane] as i64 & 31, segment);
            (if upward { origin >= bound } else { origin <= bound }).then_some(origin as usize)
        });
        let shuffled = from_fn(|lane| {
            let origin = origins[lane].unwrap_or(lane);
            if (members[lane] >> origin) & 1 == 1 { values[origin] } else { u64::MAX }
        });
        context.write(result, &shuffled);
        if let Some(in_range) = in_range {
            context.write(in_range, &origins.map(|origin| origin.is_some().into()));
        }
    })
}

pub fn vote(d: &mut Decoder) -> Result<Op> {
    let tally: fn(u32, u32) -> u64 = match d.one_of(&["all", "any", "uni", "ballot"])? {
        "all" => |ayes, members| (ayes == members).into(),
        "any" => |ayes, _| (ayes != 0).into(),
        "uni" => |ayes, members| (ayes == 0 || ayes == members).into(),
        _ => |ayes, _| ayes.into(),
    };
    d.one_of(&["pred", "b32"])?;
    let (result, [predicate]) = d.lanewise_operands([Type::Predicate])?;
    collective(d, move |context, members| {
        let ayes = context.warp.registers.mask(predicate);
        context.write(result, &members.map(|members| tally(ayes & members, members)));
    })
}

pub fn match_any(d: &mut Decoder) -> Result<Op> {
    let ty = d.ty()?;
    let (result, [value]) = d.lanewise_operands([ty])?;
    collective(d, move |context, members| {
        let values = context.read(value);
        let peers = |lane: usize| lanes_where(members[lane], |other| values[other] == values[lane]);
        context.write(result, &from_fn(|lane| peers(lane).into()));
    })
}

pub fn redux(d: &mut Decoder) -> Result<Op> {
    let combine = d.modifier(combiner).ok_or_else(|| fault!(Unsupported, "unknown reduction"))?;
    let ty = if d.one_of(&["b32", "u32", "s32"])? == "s32" { Type::S32 } else { Type::U32 };
    let (result, [value]) = d.lanewise_operands([ty])?;
    collective(d, move |context, members| {
        let values: Lanes = context.read(value);
        let total =
            |members| lanes(members).map(|lane| values[lane]).reduce(|a, b| combine(ty, a, b));
        context.write(result, &members.map(|members| total(members).unwrap_or(0)));
    })
}

pub fn elect(d: &mut Decoder) -> Result<Op> {
    let (leader, is_leader) = d.destination_pair()?;
    let is_leader = is_leader.ok_or_else(|| fault!(Unsupported, "`elect` lacks its predicate"))?;
    collective(d, move |context, members| {
        let leaders = members.map(|members| u64::from(members.trailing_zeros()));
        context.write(leader, &leaders);
        context.write(is_leader, &from_fn(|lane| (leaders[lane] == lane as u64).into()));
    })
}

pub fn sync(d: &mut Decoder) -> Result<Op> {
    collective(d, |_, _| ())
}

pub fn activemask(d: &mut Decoder) -> Result<Op> {
    d.one_of(&["b32"])?;
    let result = d.destination()?;
    effect(move |context| {
        context.write(result, &[context.active.into(); 32]);
        Ok(())
    })
}

//! Loads and stores by threads.

use super::{Decoder, Op, Type, effect, hint, whole_warp};
use crate::causality::{Strand, Use};
use crate::fault::{Result, ensure};
use crate::machine::context::{Context, Space};
use crate::machine::registers::{Lanes, Source};
use crate::machine::warp::Flow;
use crate::memory::{check_alignment, read_value, write_value};

fn vector_length(d: &mut Decoder) -> usize {
    d.any_of(&["v2", "v4", "v8"]).map_or(1, |name| usize::from(name.as_bytes()[1] - b'0'))
}

fn read_all(context: &Context, sources: &[Source]) -> Vec<Lanes> {
    sources.iter().map(|&source| context.read(source)).collect()
}

fn write_elements(bytes: &mut [u8], values: &[Lanes], lane: usize) {
    for (element, values) in bytes.chunks_mut(bytes.len() / values.len()).zip(values) {
        write_value(element, values[lane]);
    }
}

pub fn ld(d: &mut Decoder) -> Result<Op> {
    let (may_poll, space, count, ty) = (d.ordering(), d.space(), vector_length(d), d.ty()?);
    d.flag("nc");
    let (results, address) = (d.destinations()?, d.address(space)?);
    d.cache_hints()?;
    ensure!(results.len() == count, Unsupported, "expected {count} registers");
    let length = count * ty.bytes();
    Ok(Box::new(move |context| {
        let addresses = context.addresses(address);
        let mut values = [[0; 32]; 8];
        for lane in context.lanes() {
            let bytes = match space {
                // This is how a kernel reads, ahead of its wait, what an older kernel wrote.
                Space::Global if may_poll => {
                    check_alignment("a load", addresses[lane], length)?;
                    context.global.bytes(addresses[lane], length)?
                }
                _ => context.load(space, addresses[lane], length, length, lane)?,
            };
            for (element, values) in bytes.chunks(ty.bytes()).zip(&mut values) {
                values[lane] = ty.extend(read_value(element));
            }
        }
        context.track(space, &addresses, context.active, length, Use::Read)?;
        results.iter().zip(&values).for_each(|(&result, values)| context.write(result, values));
        Ok(if may_poll { Flow::Poll } else { Flow::Next })
    }))
}

pub fn st(d: &mut Decoder) -> Result<Op> {
    d.ordering();
    let (space, count, ty) = (d.space(), vector_length(d), d.ty()?);
    let (address, sources) = (d.address(space)?, d.sources(ty)?);
    d.cache_hints()?;
    ensure!(sources.len() == count, Unsupported, "expected {count} values");
    effect(move |context| {
        let (addresses, values) = (context.addresses(address), read_all(context, &sources));
        for lane in context.lanes() {
            write_elements(
                context.store(space, addresses[lane], count * ty.bytes(), lane)?,
                &values,
                lane,
            );
        }
        context.track(space, &addresses, context.active, count * ty.bytes(), Use::Write)
    })
}

pub fn st_async(d: &mut Decoder) -> Result<Op> {
    d.ordering();
    d.one_of(&["mbarrier::complete_tx::bytes"])?;
    let (space, count, ty) = (d.space(), vector_length(d), d.ty()?);
    let (address, sources, barrier) = (d.address(space)?, d.sources(ty)?, d.address(space)?);
    ensure!(sources.len() == count, Unsupported, "expected {count} values");
    let length = count * ty.bytes();
    effect(move |context| {
        let (addresses, barriers) = (context.addresses(address), context.addresses(barrier));
        let values = read_all(context, &sources);
        let mut stores = Vec::new();
        for lane in context.lanes() {
            check_alignment("a store", addresses[lane], length)?;
            let target = context.shared_address(space, addresses[lane])?;
            let barrier = context.shared_address(space, barriers[lane])?;
            ensure!(
                target.rank() == barrier.rank(),
                Undefined,
                "the mbarrier is not in the target's block"
            );
            context.check_initialised(barrier)?;
            context.cluster.shared_mut(target.rank())?.poison(target.offset(), length)?;
            stores.push((lane, target, barrier));
        }
        context.track(space, &addresses, context.active, length, Use::Write)?;
        let (site, causality) = (context.site(), &mut context.cluster.causality);
        for same_barrier in stores.chunk_by(|(.., one), (.., other)| one == other) {
            let (.., barrier) = same_barrier[0];
            let strand =
                if barrier.rank() == context.warp.rank { Strand::Own } else { Strand::Peer };
            causality.complete(causality.now(site, strand), barrier);
        }
        context.defer(move |cluster, _| {
            stores.into_iter().try_for_each(|(lane, target, barrier)| {
                let bytes =
                    cluster.shared_mut(target.rank())?.bytes_mut(target.offset(), length)?;
                write_elements(bytes, &values, lane);
                cluster.update_mbarrier(barrier, 0, -(length as i64))
            })
        });
        Ok(())
    })
}

/// `ldmatrix` and `stmatrix`. Lane `8 m + r` gives the address of row `r` of matrix `m`.
pub fn matrix(d: &mut Decoder) -> Result<Op> {
    for required in ["sync", "aligned", "m8n8", "b16"] {
        d.one_of(&[required])?;
    }
    let count = usize::from(d.one_of(&["x1", "x2", "x4"])?.as_bytes()[1] - b'0');
    let (transposed, space) = (d.flag("trans"), d.space());
    let givers = u32::MAX >> (32 - 8 * count);
    // The lane that holds an element, and the element's shift in that lane's register.
    let holder = move |row: usize, column: usize| {
        let (row, column) = if transposed { (column, row) } else { (row, column) };
        (4 * row + column / 2, 16 * (column % 2))
    };
    if d.name == "stmatrix" {
        let (address, sources) = (d.address(space)?, d.sources(Type::U32)?);
        ensure!(sources.len() == count, Unsupported, "expected {count} registers");
        return whole_warp(move |context| {
            let (addresses, values) = (context.addresses(address), read_all(context, &sources));
            for (giver, &address) in addresses.iter().enumerate().take(8 * count) {
                let address = context.shared_address(space, address)?.0.into();
                let row = context.store(Space::Shared, address, 16, giver)?;
                for (column, element) in row.chunks_mut(2).enumerate() {
                    let (lane, shift) = holder(giver % 8, column);
                    write_value(element, values[giver / 8][lane] >> shift);
                }
            }
            context.track(space, &addresses, givers, 16, Use::Write)?;
            Ok(Flow::Next)
        });
    }
    let (results, address) = (d.destinations()?, d.address(space)?);
    ensure!(results.len() == count, Unsupported, "expected {count} registers");
    whole_warp(move |context| {
        let (addresses, mut values) = (context.addresses(address), [[0; 32]; 4]);
        for (giver, &address) in addresses.iter().enumerate().take(8 * count) {
            let address = context.shared_address(space, address)?.0.into();
            let row = context.load(Space::Shared, address, 16, 16, giver)?;
            for (column, element) in row.chunks(2).enumerate() {
                let (lane, shift) = holder(giver % 8, column);
                values[giver / 8][lane] |= read_value(element) << shift;
            }
        }
        context.track(space, &addresses, givers, 16, Use::Read)?;
        results.iter().zip(&values).for_each(|(&result, values)| context.write(result, values));
        Ok(Flow::Next)
    })
}

pub fn prefetch(d: &mut Decoder) -> Result<Op> {
    let space = d.space();
    d.one_of(&["tensormap", "L1", "L2", "L2::evict_last", "L2::evict_normal"])?;
    let address = d.address(space)?;
    if space != Space::Global {
        return hint();
    }
    effect(move |context| {
        let addresses = context.addresses(address);
        context.lanes().try_for_each(|lane| context.global.bytes(addresses[lane], 1).map(drop))
    })
}

pub fn createpolicy(d: &mut Decoder) -> Result<Op> {
    let priorities =
        ["L2::evict_first", "L2::evict_normal", "L2::evict_last", "L2::evict_unchanged"];
    d.one_of(&["fractional"])?;
    d.one_of(&priorities)?;
    d.any_of(&priorities);
    d.one_of(&["b64"])?;
    d.destination()?;
    d.source_or(Type::F32, 0)?;
    hint()
}

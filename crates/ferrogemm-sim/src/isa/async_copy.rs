//! `cp.async`. Its target is poison until a wait or an mbarrier arrival needs the data.

use super::{Decoder, Op, Type, effect};
use crate::fault::{Result, ensure};
use crate::machine::cluster::Block;
use crate::machine::context::Space;
use crate::memory::{GlobalMemory, check_alignment};
use crate::units::copy_queue::{CopyQueue, SmallCopy};

pub fn copy(d: &mut Decoder) -> Result<Op> {
    d.one_of(&["shared", "shared::cta"])?;
    d.one_of(&["global"])?;
    let (target, source) = (d.address(Space::Shared)?, d.address(Space::Global)?);
    let bytes = d.immediate()? as usize;
    ensure!([4, 8, 16].contains(&bytes), Unsupported, "a copy of {bytes} bytes");
    let has_policy = d.flag("L2::cache_hint");
    let extra = d.peek(usize::from(has_policy)).and(d.peek(0));
    let is_skip_flag = extra.is_some_and(|extra| d.is_predicate(extra));
    let amount = match extra {
        Some(_) => d.source(if is_skip_flag { Type::Predicate } else { Type::U32 })?,
        None => d.constant(Type::U32, bytes as i64)?,
    };
    if has_policy {
        d.source(Type::U64)?;
    }
    d.cache_hints()?;
    effect(move |context| {
        let (targets, sources) = (context.addresses(target), context.addresses(source));
        let amounts = context.read(amount).map(|amount| amount as usize);
        for lane in context.lanes() {
            let source_bytes =
                if is_skip_flag { (1 - amounts[lane]) * bytes } else { amounts[lane] };
            ensure!(
                source_bytes <= bytes,
                Undefined,
                "{source_bytes} source bytes in a copy of {bytes}"
            );
            if source_bytes > 0 {
                context.load(Space::Global, sources[lane], source_bytes, bytes, lane)?;
            }
            check_alignment("a copy's target", targets[lane], bytes)?;
            let offset = context.shared_address(Space::Shared, targets[lane])?.offset();
            let thread = context.thread(lane);
            let block = context.block();
            block.shared.poison(offset, bytes)?;
            let copy = SmallCopy { source: sources[lane], source_bytes, offset, bytes };
            block.small_copies.entry(thread).or_default().push(copy);
        }
        Ok(())
    })
}

fn land(
    block: &mut Block,
    global: &GlobalMemory,
    thread: usize,
    count: impl Fn(&mut CopyQueue<SmallCopy>) -> usize,
) -> Result<()> {
    let queue = block.small_copies.entry(thread).or_default();
    let count = count(queue);
    queue.take(count).try_for_each(|copy| copy.land(global, &mut block.shared))
}

pub fn commit_group(_: &mut Decoder) -> Result<Op> {
    effect(|context| {
        for lane in context.lanes() {
            let thread = context.thread(lane);
            context.block().small_copies.entry(thread).or_default().commit();
        }
        Ok(())
    })
}

pub fn wait(d: &mut Decoder) -> Result<Op> {
    let commits = d.name.ends_with("wait_all");
    let groups = if commits { 0 } else { d.immediate()? as u64 };
    effect(move |context| {
        context.lanes().try_for_each(|lane| {
            let thread = context.thread(lane);
            land(&mut context.cluster.blocks[context.warp.rank], context.global, thread, |queue| {
                if commits {
                    queue.commit();
                }
                queue.due(groups)
            })
        })
    })
}

pub fn mbarrier_arrive(d: &mut Decoder) -> Result<Op> {
    let (counted, space) = (d.flag("noinc"), d.space());
    d.one_of(&["b64"])?;
    let barrier = d.address(space)?;
    effect(move |context| {
        let (addresses, rank) = (context.addresses(barrier), context.warp.rank);
        let mut arrivals = Vec::new();
        for lane in context.lanes() {
            let address = context.shared_address(space, addresses[lane])?;
            if !counted {
                context.cluster.update_mbarrier(address, -1, 0)?;
            }
            let thread = context.thread(lane);
            arrivals.push((
                thread,
                context.block().small_copies.entry(thread).or_default().issued(),
                address,
            ));
        }
        context.defer(move |cluster, global| {
            arrivals.into_iter().try_for_each(|(thread, issued, address)| {
                land(&mut cluster.blocks[rank], global, thread, |queue| queue.among_first(issued))?;
                cluster.update_mbarrier(address, 1, 0)
            })
        });
        Ok(())
    })
}

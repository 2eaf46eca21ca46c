//! `cp.async`. Its target is poison until a wait or an mbarrier arrival needs the data.

use super::{Decoder, Op, Type, effect};
use crate::causality::{Access, BarrierName, Scope, Semantics, Site, Strand, Use};
use crate::fault::{Result, ensure};
use crate::machine::cluster::Cluster;
use crate::machine::context::Space;
use crate::memory::{GlobalMemory, SharedAddress, check_alignment};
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
            // As memcheck does, this holds a short copy to its full size. An empty one needs an address.
            match source_bytes {
                0 => context.global.bytes(sources[lane], 1)?,
                _ => context.load(Space::Global, sources[lane], bytes, bytes, lane)?,
            };
            check_alignment("a copy's target", targets[lane], bytes)?;
            let target = context.shared_address(Space::Shared, targets[lane])?;
            let (thread, offset, pc) = (context.thread(lane), target.offset(), context.pc);
            context.block().shared.poison(offset, bytes)?;
            context.check_order(target, bytes, Use::Write)?;
            let copy = SmallCopy { source: sources[lane], source_bytes, offset, bytes, pc };
            context.block().small_copies.entry(thread).or_default().push(copy);
        }
        Ok(())
    })
}

/// A copy counts as its warp's write from now on, so no earlier barrier or fence covers it.
fn land(
    cluster: &mut Cluster,
    global: &GlobalMemory,
    (rank, warp): (usize, usize),
    thread: usize,
    count: impl Fn(&mut CopyQueue<SmallCopy>) -> usize,
) -> Result<()> {
    let (block, causality) = (&mut cluster.blocks[rank], &mut cluster.causality);
    let queue = block.small_copies.entry(thread).or_default();
    let count = count(queue);
    queue.take(count).try_for_each(|copy| {
        let moment = causality.now(Site { warp, pc: copy.pc }, Strand::Copy);
        let target = SharedAddress::new(rank, copy.offset);
        causality.record(target, copy.bytes, Access { what: Use::Write, moment });
        copy.land(global, &mut block.shared)
    })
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
        let (rank, warp) = (context.warp.rank, context.site().warp);
        context.lanes().try_for_each(|lane| {
            let thread = context.thread(lane);
            land(context.cluster, context.global, (rank, warp), thread, |queue| {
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
        let (site, mut barriers) = (context.site(), Vec::from_iter(arrivals.iter().map(|to| to.2)));
        barriers.dedup();
        for &barrier in &barriers {
            context.check_initialised(barrier)?;
            let semantics = Semantics { is_relaxed: true, scope: Scope::Block };
            context.cluster.causality.arrive(site, BarrierName::Mbarrier(barrier), semantics);
        }
        context.defer(move |cluster, global| {
            for &(thread, issued, _) in &arrivals {
                land(cluster, global, (rank, site.warp), thread, |queue| {
                    queue.among_first(issued)
                })?;
            }
            for barrier in barriers {
                cluster.causality.complete(cluster.causality.now(site, Strand::Copy), barrier);
            }
            arrivals
                .into_iter()
                .try_for_each(|(.., address)| cluster.update_mbarrier(address, 1, 0))
        });
        Ok(())
    })
}

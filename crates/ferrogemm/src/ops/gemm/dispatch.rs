//! The one place that chooses a product's route. It is pure, so any GPU can be planned for anywhere.

use super::feed::{Feed, MOST_QUANTIZED_TOKENS, TokenFeed};
use super::job::{GemmJob, Grouping, Product, RowForm};
use super::mixed_input::tiling::MixedTiling;
use super::mixed_input::{MixedPlan, MixedProblem};
use super::plan::{MainKernel, Plan};
use super::planner;
use super::pre_pass::{Conversion, PrePasses, dequantize_layer, quantize};
use super::tiled::maps::is_padded;
use super::tiled::problem::Problem;
use super::tiled::{Pick, microscales};
use super::tuning::{self, TunedProduct};
use crate::device::{KernelPath, Resources};
use crate::format::{Factor, MX_BLOCK};
use crate::kernel::tma;
use crate::{DType, Device, DeviceSpec, Error, Format, Result, Settings, Tensor};

/// From this many rows and columns on, the faster 16-bit kernel repays a pass over each operand.
const DEQUANTIZES_FROM: usize = 512;
/// From this many tokens on, the FP8 kernel repays a pass over the scales.
const UNPACKS_FROM: usize = 33;
/// Up to this many tokens, the mixed-input kernel's smaller tiles share out dense FP4 weights better.
const THIN_W4A8: usize = 8;
const THIN_W4A16: usize = 32;
/// The same for the mean group. Only the tiled kernel follows uneven ones.
const THIN_W4A16_GROUPS: usize = 6;
/// Its time to fetch scales counts for more where they take two words a stage.
const THIN_GROUPS_WITH_MANY_SCALES: usize = 24;

/// An operation that is one product. None of these methods touches memory.
pub trait Planned {
    /// Checks every argument.
    fn job(&self, out: &Tensor<'_>, device: Device) -> Result<GemmJob>;

    /// What running it would launch on such a device.
    fn plan(&self, device: &DeviceSpec, settings: Settings, out: &Tensor<'_>) -> Result<Plan> {
        non_empty(self, out)?.plan(&Resources::new(device, &settings)?, settings)
    }

    /// Every plan that is worth pricing: those of the usual route, then those of any other.
    fn candidates(
        &self,
        device: &DeviceSpec,
        settings: Settings,
        out: &Tensor<'_>,
    ) -> Result<Vec<Plan>> {
        non_empty(self, out)?.candidates(&Resources::new(device, &settings)?, settings)
    }

    /// The candidates by their estimates, after the one that an untuned call takes.
    fn ranked(
        &self,
        device: &DeviceSpec,
        settings: Settings,
        out: &Tensor<'_>,
    ) -> Result<Vec<Plan>> {
        let mut plans = self.candidates(device, settings, out)?;
        let usual_is_tiled = plans.first().map(|plan| plan.tiled().is_some());
        plans.sort_by(|first, second| first.microseconds().total_cmp(&second.microseconds()));
        if let Some(usual) =
            plans.iter().position(|plan| Some(plan.tiled().is_some()) == usual_is_tiled)
        {
            plans[..=usual].rotate_right(1);
        }
        Ok(plans)
    }

    /// Its operation and sizes in the tuning file, if that can hold it.
    fn tuning_entry(
        &self,
        device: &DeviceSpec,
        settings: Settings,
        out: &Tensor<'_>,
    ) -> Result<Option<(String, [u32; 3])>> {
        let (job, resources) =
            (non_empty(self, out)?.with_a_quantized()?, Resources::new(device, &settings)?);
        Ok(TunedProduct::of(&job, &resources).map(|tuned| (tuned.op(), tuned.shape)))
    }
}

fn non_empty(operation: &(impl Planned + ?Sized), out: &Tensor<'_>) -> Result<GemmJob> {
    match operation.job(out, out.device())? {
        job if job.product.is_empty() => {
            Err(Error::invalid("out", "at least one element to plan for", "none"))
        }
        job => Ok(job),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Route {
    /// To the path's tiled GEMM, as the operands are or after an exact conversion.
    Tiled(Option<Conversion>),
    /// To a kernel that dequantizes in registers.
    MixedInput,
}

/// Whether four-bit weights meet so few tokens, `m`, that a mixed-input kernel is the faster one.
fn is_thin(job: &GemmJob, m: usize) -> bool {
    let has_many_scales = job
        .product
        .b
        .scales
        .is_some_and(|scales| scales.k_per_scale() / scales.dtype().size() < MX_BLOCK);
    m <= match (job.product.a.scales, &job.grouping) {
        (Some(_), Grouping::None) if job.tokens.is_none() => THIN_W4A8,
        (Some(_), _) => 0,
        (None, Grouping::None) => THIN_W4A16,
        (None, _) if has_many_scales => THIN_GROUPS_WITH_MANY_SCALES,
        (None, _) => THIN_W4A16_GROUPS,
    }
}

/// The usual route for a job whose operands are final, and the other one if there is one.
fn routes(job: &GemmJob, resources: &Resources, settings: Settings) -> (Route, Option<Route>) {
    let (product, [_, m, n, _]) = (&job.product, job.typical_sizes());
    if !product.is_mixed() {
        return (Route::Tiled(None), None);
    }
    let conversion = Conversion::exact_for(job);
    let converted = conversion.map(|conversion| Route::Tiled(Some(conversion)));
    // The route sets the order of the sums, so an invariant call takes one route for every M.
    let unpacking_pays = settings.batch_invariant || m >= UNPACKS_FROM;
    let conversion_pays = match conversion {
        Some(Conversion::UnpackScales) => unpacking_pays,
        _ => !settings.batch_invariant && m.min(n) >= DEQUANTIZES_FROM,
    };
    let (usual, other) = match (converted, &job.grouping) {
        (Some(route), Grouping::K(_)) => (route, None),
        _ if microscales::describe(product, resources.path).is_some() => {
            (Route::Tiled(None), Some(Route::MixedInput))
        }
        _ if microscales::four_bit_weights(product, resources.path).is_some() => {
            let unpacks = !product.a.is_plain_or_block_fp8();
            let has_words = product.b.scales.is_some_and(|scales| {
                microscales::has_words(&scales, product.factors()[1].1, resources.path)
            });
            let route = Route::Tiled(unpacks.then_some(Conversion::UnpackScales));
            // W4A16 loses less on a mixed-input kernel than a few tokens would by copying all scales.
            let shuns_copy = !has_words
                && product.a.scales.is_none()
                && (settings.batch_invariant || !resources.has_scratch);
            match (has_words && !unpacks && !is_thin(job, m)) || (unpacking_pays && !shuns_copy) {
                true => (route, Some(Route::MixedInput)),
                false => (Route::MixedInput, Some(route)),
            }
        }
        (Some(route), _) if conversion_pays => (route, Some(Route::MixedInput)),
        _ => (Route::MixedInput, converted),
    };
    // Only a tiled kernel takes a feed.
    (usual, other.filter(|_| job.tokens.is_none()))
}

impl GemmJob {
    /// The forced plan, or else the tuned one, or else the cheapest of the usual route.
    pub(crate) fn plan(&self, resources: &Resources, settings: Settings) -> Result<Plan> {
        // A forced tiling may not be one that can quantize.
        if let Some(fed) = self.with_a_fed(resources)?
            && let Ok(plan) = fed.plan(resources, settings)
            && plan.main.feed().is_some()
        {
            return Ok(plan);
        }
        let quantized = self.quantizes_a.map(|_| self.with_a_quantized()).transpose()?;
        let dispatch = Dispatch { call: self, job: quantized.as_ref().unwrap_or(self), resources };
        let (usual, other) = routes(dispatch.job, resources, settings);
        let route_of = |name: &str, other: Option<Route>| {
            let has_name =
                |route: &Route| (*route == Route::MixedInput) == MixedTiling::is_name(name);
            other.filter(has_name).unwrap_or(usual)
        };
        if let Some(name) = settings.forced {
            let forced = dispatch.choose(route_of(name, other), Pick::Forced(name))?;
            return forced
                .ok_or_else(|| Error::invalid("tiling", "one that can compute the problem", name));
        }
        if let Some(name) = tuning::stored(dispatch.job, resources)
            && let route = route_of(name, other.filter(|_| !settings.batch_invariant))
            && let Some(tuned) = dispatch.choose(route, Pick::Tuned(name))?
        {
            return Ok(tuned);
        }
        dispatch.choose(usual, Pick::Cheapest)?.ok_or_else(|| {
            let [batch, m, n, _] = self.typical_sizes();
            Error::Unsupported(format!(
                "{batch} products of {m} by {n} have too many tiles for one launch on this GPU"
            ))
        })
    }

    fn candidates(&self, resources: &Resources, settings: Settings) -> Result<Vec<Plan>> {
        if let Some(fed) = self.with_a_fed(resources)?
            && routes(&fed, resources, settings).0 != Route::MixedInput
        {
            return fed.candidates(resources, settings);
        }
        let job = &self.with_a_quantized()?;
        let (dispatch, (usual, other)) =
            (Dispatch { call: self, job, resources }, routes(job, resources, settings));
        let mut plans = dispatch.candidates(usual)?;
        if let Some(route) = other.filter(|_| !settings.batch_invariant) {
            plans.extend(dispatch.candidates(route)?);
        }
        Ok(plans)
    }

    /// The job whose kernel quantizes `a` itself, where there is one and that pays.
    pub(super) fn with_a_fed(&self, resources: &Resources) -> Result<Option<Self>> {
        let (x, Product { m, k, .. }) = (self.product.a.values, self.product);
        let feed = Feed::Quantize(x.dtype);
        // Stages of four-bit weights go by too fast for the warps that quantize more tokens.
        let has_four_bits = self.product.b.values.dtype.values_per_element() > 1;
        let pays = self.quantizes_a == Some(Format::FP8_TOKEN)
            && resources.path == KernelPath::Hopper
            && m <= if has_four_bits { THIN_W4A8 } else { MOST_QUANTIZED_TOKENS }
            && feed.can_read(&x, k);
        let fed = |job| Self { tokens: Some(TokenFeed::new(feed, x)), ..job };
        pays.then(|| self.with_a_quantized().map(fed)).transpose()
    }

    /// The job once any quantizing is done. Plans depend on addresses only through their alignment.
    fn with_a_quantized(&self) -> Result<Self> {
        let mut product = self.product;
        self.quantizes_a
            .map(|format| quantize::replace_a(&mut product, format, |_| Ok(0)))
            .transpose()?;
        Ok(Self { product, quantizes_a: None, ..*self })
    }
}

struct Dispatch<'a> {
    /// As the caller made it.
    call: &'a GemmJob,
    /// The same, with `a` quantized.
    job: &'a GemmJob,
    resources: &'a Resources,
}

/// A route's conversion, the size of its results, and the job that the main kernel then gets.
#[derive(Clone, Copy)]
struct Converted<'a> {
    conversion: Option<Conversion>,
    bytes: usize,
    job: &'a GemmJob,
}

impl Dispatch<'_> {
    fn choose(&self, route: Route, pick: Pick) -> Result<Option<Plan>> {
        let resources = self.resources;
        self.along(route, |converted| {
            let main = if route == Route::MixedInput {
                MainKernel::MixedInput(MixedPlan::choose(
                    &MixedProblem::of(converted.job),
                    resources,
                    pick,
                )?)
            } else {
                let problem = Problem::of(converted.job, resources);
                // What was tuned for BF16 or FP8 also serves the products that are converted to it.
                let may_be_tuned = pick == Pick::Cheapest && converted.conversion.is_some();
                let name = may_be_tuned.then(|| tuning::stored(converted.job, resources)).flatten();
                let tuned =
                    name.and_then(|name| planner::choose(&problem, resources, Pick::Tuned(name)));
                MainKernel::Tiled(
                    problem,
                    tuned.or_else(|| planner::choose(&problem, resources, pick))?,
                )
            };
            Some(self.complete(converted, main))
        })
    }

    fn candidates(&self, route: Route) -> Result<Vec<Plan>> {
        self.along(route, |converted| {
            let complete = |main| self.complete(converted, main);
            if route == Route::MixedInput {
                let problem = MixedProblem::of(converted.job);
                return MixedPlan::candidates(&problem, self.resources)
                    .map(MainKernel::MixedInput)
                    .map(complete)
                    .collect();
            }
            let problem = Problem::of(converted.job, self.resources);
            let plans = planner::candidates(&problem, self.resources).into_iter();
            plans.map(|plan| complete(MainKernel::Tiled(problem, plan))).collect()
        })
    }

    fn along<T>(&self, route: Route, then: impl FnOnce(Converted<'_>) -> T) -> Result<T> {
        let Route::Tiled(Some(conversion)) = route else {
            return Ok(then(Converted { conversion: None, bytes: 0, job: self.job }));
        };
        let is_layer = conversion == Conversion::Dequantize(DType::BF16)
            && self.call.quantizes_a == Some(Format::MXFP8)
            && dequantize_layer::suits(&self.call.product);
        let (conversion, mut bytes) =
            (if is_layer { Conversion::DequantizeLayer } else { conversion }, 0_usize);
        let job = &conversion.target(self.job, |more| {
            bytes = bytes.saturating_add(more);
            Ok(0)
        })?;
        Ok(then(Converted { conversion: Some(conversion), bytes, job }))
    }

    /// Adds the copies and tables that the main kernel needs.
    fn complete(
        &self,
        Converted { conversion, bytes, job }: Converted<'_>,
        main: MainKernel,
    ) -> Plan {
        let quantizes_a =
            self.call.quantizes_a.filter(|_| conversion != Some(Conversion::DequantizeLayer));
        let mut pre_passes = PrePasses { quantizes_a, conversion, ..PrePasses::default() };
        let group_pass = match &job.grouping {
            Grouping::Rows(groups) if groups.form == RowForm::Labels && !main.scans_labels() => {
                Some("find the runs of the labels")
            }
            Grouping::K(_) => Some("make a tensor map for each group"),
            _ => None,
        };
        // The table of groups along K copies whichever of them need it.
        if job.product.k > 0 && !matches!(job.grouping, Grouping::K(_)) {
            for (side, (factor, shape)) in job.product.factors().into_iter().enumerate() {
                (pre_passes.repacks_values[side], pre_passes.repacks_scales[side]) =
                    repacks(factor, shape, side, &main, self.resources.path);
            }
        }
        pre_passes.repacks_values[0] &= job.tokens.is_none();
        Plan { pre_passes, group_pass, converted_bytes: bytes, main, resources: *self.resources }
    }
}

/// Whether the kernel needs a copy of the values, and of the scales, of `a` (0) or `b` (1).
fn repacks(
    factor: &Factor,
    shape @ [_, len, k]: [usize; 3],
    side: usize,
    main: &MainKernel,
    path: KernelPath,
) -> (bool, bool) {
    let (values, cols) = (&factor.values, k / factor.values.dtype.values_per_element());
    let MainKernel::Tiled(problem, _) = main else {
        return (!tma::is_addressable(values, len, cols), false);
    };
    let is_four_bit = side == 1 && problem.has_four_bit_weights();
    let side = if side == 0 { &problem.a } else { &problem.b };
    let is_addressable = match problem.is_microscaled() && is_padded(values, problem.input) {
        true => tma::is_paddable(values, len, cols),
        false => tma::is_addressable(values, len, cols),
    };
    let lacks_words = (side.microscales.is_some() || is_four_bit)
        && factor.scales.is_some_and(|scales| !microscales::has_words(&scales, shape, path));
    (side.is_k_major && !is_addressable, lacks_words)
}

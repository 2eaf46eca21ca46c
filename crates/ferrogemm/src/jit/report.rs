//! What the assembler says about a kernel.

use super::Artifact;

/// The figures of one kernel's `ptxas -v` output.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// Registers of a thread at launch.
    pub registers: u32,
    /// Bytes of local memory that a thread uses.
    pub stack_bytes: u32,
    /// Bytes stored to, plus bytes loaded from, local memory for want of registers.
    pub spill_bytes: u32,
    /// Warnings and notes of lost performance, such as serialised `wgmma` instructions.
    pub warnings: Vec<String>,
}

impl Report {
    /// Whether the assembler had to make `wgmma` instructions wait for each other.
    pub fn serializes_wgmma(&self) -> bool {
        self.warnings.iter().any(|line| line.contains("wgmma") || line.contains("warpgroup."))
    }

    /// Whether the kernel has no spills and drew no warnings.
    pub fn is_clean(&self) -> bool {
        self.spill_bytes == 0 && self.warnings.is_empty()
    }

    fn parse(log: &str) -> Option<Self> {
        let total = |unit| figures(log, unit).sum::<u32>();
        let marks = ["warning", "Potential Performance Loss", "is injected"];
        let warnings = log.lines().filter(|line| marks.iter().any(|mark| line.contains(mark)));
        Some(Self {
            registers: figures(log, " registers").max()?,
            stack_bytes: total(" bytes stack frame"),
            spill_bytes: total(" bytes spill stores") + total(" bytes spill loads"),
            warnings: warnings.map(|line| line.trim().to_owned()).collect(),
        })
    }
}

impl Artifact {
    /// The assembler's figures, or `None` if compilation stopped at PTX.
    pub fn report(&self) -> Option<Report> {
        Report::parse(&self.log)
    }
}

/// Every number that comes right before `unit`.
fn figures<'a>(log: &'a str, unit: &'a str) -> impl Iterator<Item = u32> + 'a {
    log.match_indices(unit).filter_map(|(end, _)| log[..end].rsplit(' ').next()?.parse().ok())
}

//! A Trace: how one solution fared on one workload.

use serde_json::{Value, json};

use super::Workload;
use crate::document::float_json;
use crate::field::Field;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Status {
    Passed,
    IncorrectShape,
    IncorrectNumerical,
    IncorrectDtype,
    RuntimeError,
    CompileError,
    Timeout,
}

const STATUSES: [(Status, &str); 7] = [
    (Status::Passed, "PASSED"),
    (Status::IncorrectShape, "INCORRECT_SHAPE"),
    (Status::IncorrectNumerical, "INCORRECT_NUMERICAL"),
    (Status::IncorrectDtype, "INCORRECT_DTYPE"),
    (Status::RuntimeError, "RUNTIME_ERROR"),
    (Status::CompileError, "COMPILE_ERROR"),
    (Status::Timeout, "TIMEOUT"),
];

impl Status {
    pub fn name(self) -> &'static str {
        STATUSES[self as usize].1
    }

    fn read(field: &Field) -> Option<Self> {
        let name = field.one_of(&STATUSES.map(|row| row.1))?;
        STATUSES.iter().find(|row| row.1 == name).map(|row| row.0)
    }
}

#[derive(Clone)]
pub struct Environment {
    pub hardware: String,
    pub libs: Vec<(String, String)>,
}

#[derive(Clone, Copy)]
pub struct Correctness {
    pub max_absolute_error: f64,
    pub max_relative_error: f64,
    pub matched_ratio: Option<f64>,
}

#[derive(Clone, Copy)]
pub struct Performance {
    pub latency_ms: f64,
    pub reference_latency_ms: f64,
    pub speedup_factor: f64,
}

pub struct Evaluation {
    pub status: Status,
    pub environment: Environment,
    pub timestamp: String,
    /// Written, but not kept on reading: a folder's logs can be large.
    pub log: String,
    pub correctness: Option<Correctness>,
    pub performance: Option<Performance>,
    /// A field of our own, which tells whether anything that decides the result has changed.
    pub fingerprint: Option<String>,
}

pub struct Trace {
    pub definition: String,
    pub solution: String,
    pub workload: Workload,
    pub evaluation: Evaluation,
}

impl Trace {
    pub fn read(field: &Field) -> Option<Self> {
        field.object()?;
        let definition = field.required("definition", Field::filled_text);
        let workload = field.required("workload", Workload::read);
        let solution = field.required("solution", Field::text);
        let evaluation = field.required("evaluation", Evaluation::read);
        Some(Self {
            definition: definition?,
            solution: solution?,
            workload: workload?,
            evaluation: evaluation?,
        })
    }

    /// A line of a workload file is a trace that has not been run. It names its definition.
    pub fn read_workload(field: &Field) -> Option<(String, Workload)> {
        field.object()?;
        for key in ["solution", "evaluation"] {
            field.nullable(key, |field| field.expected::<()>("null in a workload file"));
        }
        let definition = field.required("definition", Field::filled_text);
        definition.zip(field.required("workload", Workload::read))
    }
}

impl Environment {
    pub fn read(field: &Field) -> Option<Self> {
        field.object()?;
        let hardware = field.required("hardware", Field::filled_text);
        let libs = field.optional("libs", |libs| libs.entries(|_, version| version.text()));
        Some(Self { hardware: hardware?, libs: libs.unwrap_or_default() })
    }
}

impl Evaluation {
    fn read(field: &Field) -> Option<Self> {
        field.object()?;
        let status = field.required("status", Status::read);
        let environment = field.required("environment", Environment::read);
        let timestamp = field.required("timestamp", Field::filled_text);
        field.optional("log", Field::text);
        let passed = status? == Status::Passed;
        let compared = passed || status? == Status::IncorrectNumerical;
        let correctness = read_section(field, "correctness", compared, read_correctness);
        let performance = read_section(field, "performance", passed, read_performance);
        Some(Self {
            status: status?,
            environment: environment?,
            timestamp: timestamp?,
            log: String::new(),
            correctness,
            performance,
            fingerprint: field.nullable("ferrogemm_fingerprint", Field::text),
        })
    }

    pub fn to_json(&self) -> Value {
        let libs: Value = self.environment.libs.iter().cloned().collect();
        json!({
            "status": self.status.name(),
            "environment": {"hardware": self.environment.hardware, "libs": libs},
            "timestamp": self.timestamp,
            "log": self.log,
            "correctness": self.correctness.map(|errors| json!({
                "max_relative_error": float_json(errors.max_relative_error),
                "max_absolute_error": float_json(errors.max_absolute_error),
                "extra": errors.matched_ratio.map(|ratio| json!({"matched_ratio": ratio})),
            })),
            "performance": self.performance.map(|times| json!({
                "latency_ms": times.latency_ms,
                "reference_latency_ms": times.reference_latency_ms,
                "speedup_factor": times.speedup_factor,
            })),
            "ferrogemm_fingerprint": self.fingerprint,
        })
    }
}

/// The status decides whether a section must be there or must not.
fn read_section<T>(
    evaluation: &Field,
    key: &str,
    belongs: bool,
    read: fn(&Field) -> Option<T>,
) -> Option<T> {
    match belongs {
        true => evaluation.required(key, read),
        false => evaluation.nullable(key, |section| section.expected("null with this status")),
    }
}

fn read_figure(section: &Field, key: &str, may_be_nan: bool) -> f64 {
    let figure = section.optional(key, |field| match field.float()? {
        figure if figure >= 0.0 || figure.is_nan() && may_be_nan => Some(figure),
        _ => field.expected("a number that is not negative"),
    });
    figure.unwrap_or(0.0)
}

fn read_correctness(section: &Field) -> Option<Correctness> {
    section.object()?;
    section.nullable("extra", Field::object);
    Some(Correctness {
        max_absolute_error: read_figure(section, "max_absolute_error", true),
        max_relative_error: read_figure(section, "max_relative_error", true),
        matched_ratio: None,
    })
}

fn read_performance(section: &Field) -> Option<Performance> {
    section.object()?;
    Some(Performance {
        latency_ms: read_figure(section, "latency_ms", false),
        reference_latency_ms: read_figure(section, "reference_latency_ms", false),
        speedup_factor: read_figure(section, "speedup_factor", false),
    })
}

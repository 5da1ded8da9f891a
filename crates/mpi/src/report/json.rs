//! The report as a site's accounting reads it: one line of JSON, added to a file.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::time::SystemTime;

use serde_json::{Map, Value, json};

use super::figures::{Cost, Figures, Job, ORIGIN_NAMES};
use crate::ledger::Account;

fn seconds(nanos: u64) -> f64 {
    nanos as f64 / 1e9
}

fn cost(cost: Cost) -> Value {
    json!({ "count": cost.count, "seconds": seconds(cost.nanos), "share": cost.share })
}

fn value(job: &Job<'_>) -> Value {
    let each = |figure: fn(&Figures) -> u64| job.ranks.iter().map(figure).collect::<Vec<_>>();
    let by_origin = ORIGIN_NAMES.into_iter().map(|(origin, name, _)| {
        (name.into(), cost(job.cost(|it| it.by_origin[origin as usize], Account::run_nanos)))
    });
    let forecast = job.choices().map(|(choice, flags)| {
        let saved = seconds(job.most(|it| it.saved[choice].nanos));
        (flags.command().into(), json!({ "count": job.forecast(choice), "seconds_saved": saved }))
    });
    json!({
        "format": 1,
        "ended": SystemTime::UNIX_EPOCH.elapsed().map(|time| time.as_secs()).ok(),
        "job": (["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"].into_iter().find_map(|name| std::env::var(name).ok())),
        "program": std::env::current_exe().ok().map(|path| path.to_string_lossy().into_owned()),
        "mode": job.flags.map_or("observe", |flags| flags.command()),
        "seconds": seconds(job.most(Account::run_nanos)),
        "start_up_seconds": seconds(job.most(|it| it.start_up_nanos)),
        "registrations": {
            "all": cost(job.cost(Account::registered, Account::run_nanos)),
            "start_up": cost(job.cost(|it| it.start_up, Account::run_nanos)),
            "steady": cost(job.cost(|it| it.steady, Account::run_nanos)),
            "by_origin": by_origin.collect::<Map<_, _>>(),
        },
        "forecast": forecast.collect::<Map<_, _>>(),
        "advice": job.advice().map(|(_, flags)| flags.command()),
        "ranks": {
            "rank": each(|it| it.rank),
            "peak_pinned_bytes": each(|it| it.account.peak_pinned),
            "peak_resident_bytes": each(|it| it.account.peak_resident),
            "peak_gpu_bytes": each(|it| it.gpu.peak),
            "peak_other_gpu_bytes": each(|it| it.stray_gpu.peak),
            "allocations_served": each(|it| it.served),
            "large_malloc_blocks": each(|it| it.malloc_blocks),
            "windows_served": each(|it| it.windows_served),
            "registrations_saved": each(|it| it.saved),
        },
    })
}

/// Adds the line in one write, so that jobs and ranks may share a file.
pub(super) fn append(job: &Job<'_>, path: &Path) -> io::Result<()> {
    File::options().append(true).create(true).open(path)?.write_all(format!("{}\n", value(job)).as_bytes())
}

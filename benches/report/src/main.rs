//! Runs the workloads on every allocator, and prints the tables. `scripts/bench` puts it in a folder with all that it
//! starts, and that folder can be copied to another machine.

mod chart;
mod page;
mod run;
mod sections;
mod table;

use std::error::Error;
use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use lexopt::prelude::*;

use page::Part;
use run::Runner;

const USAGE: &str = "\
run [OPTION...] [SECTION...]     runs these sections, or all that were packed

  --rounds N     the samples of each figure (3)
  --jobs N       how many whole programs run at once (a quarter of the cores)
  --only TEXT    only the workloads whose command has TEXT in it; prints the commands too
  --peer NAME    only this peer
  --save FILE    keeps the results, after each section
  --write DOCS   puts the results into DOCS/performance.md and its charts, and leaves the other sections
  --from FILE    runs nothing, and takes saved results; of several files, the last wins";

fn main() -> ExitCode {
    report().unwrap_or_else(|error| {
        eprintln!("report: {error}");
        ExitCode::from(2)
    })
}

fn report() -> Result<ExitCode, Box<dyn Error>> {
    let (mut runner, mut chosen, mut parts) = (Runner::new()?, Vec::new(), Vec::new());
    let (mut save, mut docs) = (None::<PathBuf>, None::<PathBuf>);
    let mut parser = lexopt::Parser::from_env();
    while let Some(argument) = parser.next()? {
        match argument {
            Long("rounds") => runner.rounds = parser.value()?.parse()?,
            Long("jobs") => runner.jobs = parser.value()?.parse()?,
            Long("only") => runner.only = Some(parser.value()?.string()?),
            Long("peer") => runner.peer = Some(parser.value()?.string()?),
            Long("save") => save = Some(parser.value()?.into()),
            Long("write") => docs = Some(parser.value()?.into()),
            Long("from") => parts.extend(page::read(parser.value()?.as_ref())?),
            Value(name) => chosen.push(sections::named(&name.string()?)?),
            Short('h') | Long("help") => {
                println!("{USAGE}\n\nSections: {}", sections::names());
                return Ok(ExitCode::SUCCESS);
            }
            _ => return Err(format!("{}\n\n{USAGE}", argument.unexpected()).into()),
        }
    }
    if (save.is_some() || docs.is_some()) && (runner.only.is_some() || runner.peer.is_some()) {
        return Err("--save and --write take whole sections, so leave out --only and --peer".into());
    }
    if !parts.is_empty() && (docs.is_none() || !chosen.is_empty()) {
        return Err("--from needs --write, and takes no sections".into());
    }
    if let Some(peer) = runner.peer.as_deref().filter(|peer| !run::peers().contains(peer)) {
        return Err(format!("{peer:?} is none of {}", run::peers().join(", ")).into());
    }

    let mut is_whole = true;
    if parts.is_empty() {
        if chosen.is_empty() {
            let packed = fs::read_to_string(runner.pack.join("sections"))?;
            chosen = packed.split_whitespace().map(sections::named).collect::<Result<_, _>>()?;
        }
        let machine = machine(&runner);
        println!("{machine}\n");
        for section in chosen {
            let (start, name) = (Instant::now(), section.name);
            let outcome = (section.run)(&runner);
            let failures = String::from_iter(runner.take_failures().iter().map(|it| format!("\n- {it}\n")));
            is_whole &= outcome.is_ok() && failures.is_empty();
            match outcome {
                Ok(output) => {
                    let text = format!("### `{name}`: {}\n\n{}{failures}", section.title, output.text);
                    println!("{text}");
                    parts.push(Part {
                        name: name.into(),
                        machine: machine.clone(),
                        text,
                        chart: output.chart,
                    });
                }
                Err(cause) => println!("### `{name}` cannot run here: {cause}\n{failures}"),
            }
            eprintln!("({name} took {:.0} s)\n", start.elapsed().as_secs_f64());
            save.iter().try_for_each(|file| page::save(file, &parts))?;
        }
    }
    docs.iter().try_for_each(|docs| page::write(docs, &parts))?;
    Ok(if is_whole { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn machine(runner: &Runner) -> String {
    let read = |path: &str| fs::read_to_string(runner.pack.join(path)).unwrap_or_default();
    let (cpuinfo, transparent) = (read("/proc/cpuinfo"), read("/sys/kernel/mm/transparent_hugepage/enabled"));
    let field = |name| cpuinfo.lines().find_map(|line| Some(line.strip_prefix(name)?.split_once(": ")?.1));
    let sharing = if field("siblings") == field("cpu cores") { "" } else { ", hyperthreads counted" };
    format!(
        "{} cores ({}{sharing}), Linux {}, {}, transparent huge pages `{}`; {} rounds; {}",
        run::cores(),
        field("model name").unwrap_or(std::env::consts::ARCH),
        read("/proc/sys/kernel/osrelease").split(['-', '\n']).next().unwrap_or_default(),
        runner.output("getconf GNU_LIBC_VERSION").map_or("no glibc".into(), |it| it.stdout).trim(),
        transparent.split(['[', ']']).nth(1).unwrap_or("absent"),
        runner.rounds,
        read("versions").trim(),
    )
}

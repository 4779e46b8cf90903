//! An HTML page: its text, its tables, and the frame of each drawing.

use std::fmt::{self, Display, Write};
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use vmpool_cli::error::{Error, Result};

use crate::grid::Grid;

/// The width of every drawing, in its own units.
pub const WIDTH: f64 = 960.0;
/// The room to the left of a drawing, for its labels.
pub const MARGIN: f64 = 76.0;

/// A page in the making. Every method takes plain text, and escapes it.
pub struct Page {
    path: PathBuf,
    title: String,
    body: String,
}

impl Page {
    /// Fails now, before a long run, if `path` cannot be written or is one of the `inputs`.
    pub fn create(path: &Path, inputs: &[impl AsRef<Path>]) -> Result<Self> {
        let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
        let existing = identity(path);
        if existing.is_some() && inputs.iter().any(|input| identity(input.as_ref()) == existing) {
            return Err(Error::in_file(path, "the page would overwrite this trace"));
        }
        let probe = File::options().append(true).create(true).open(path);
        probe.map_err(|error| Error::in_file(path, error))?;
        if existing.is_none() && !path.is_symlink() {
            fs::remove_file(path).map_err(|error| Error::in_file(path, error))?;
        }
        Ok(Self { path: path.to_owned(), title: String::new(), body: String::new() })
    }

    pub fn finish(self) -> Result<()> {
        let (title, style, body) = (Text(&self.title), include_str!("style.css"), &self.body);
        let html = format!(
            "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
             <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
             <title>{title} · vmpool</title>\n<style>\n{style}</style>\n<main>\n{body}</main>\n"
        );
        fs::write(&self.path, html).map_err(|error| Error::in_file(&self.path, error))
    }

    pub(super) fn markup(&mut self, html: fmt::Arguments<'_>) {
        writeln!(self.body, "{html}").expect("a String takes any text");
    }

    pub fn title(&mut self, title: &str, subtitle: &str) {
        self.title = title.to_owned();
        self.markup(format_args!("<p class=\"brand\">vmpool</p><h1>{}</h1>", Text(title)));
        self.text(subtitle);
    }

    pub fn section(&mut self, title: &str, subtitle: &str) {
        self.markup(format_args!("<h2>{}</h2>", Text(title)));
        self.text(subtitle);
    }

    pub fn heading(&mut self, text: &str) {
        self.markup(format_args!("<h3>{}</h3>", Text(text)));
    }

    pub fn text(&mut self, text: &str) {
        self.markup(format_args!("<p>{}</p>", Text(text)));
    }

    /// The page's answer, a sentence or two to a line.
    pub fn lead(&mut self, lines: &[String]) {
        for line in lines {
            self.markup(format_args!("<p class=\"lead\">{}</p>", Text(line)));
        }
    }

    pub fn warning(&mut self, text: &str) {
        self.markup(format_args!("<p class=\"warning\">{}</p>", Text(text)));
    }

    /// A row of headline figures, each under its name.
    pub fn tiles(&mut self, tiles: &[(&str, String)]) {
        self.markup(format_args!("<dl>"));
        for (name, value) in tiles {
            self.markup(format_args!("<div><dt>{}</dt><dd>{}</dd></div>", Text(name), Text(value)));
        }
        self.markup(format_args!("</dl>"));
    }

    pub fn grid(&mut self, grid: &Grid) {
        self.markup(format_args!("<div class=\"card\"><table>"));
        for (index, row) in grid.rows.iter().enumerate() {
            let tag = if index == 0 { "th" } else { "td" };
            let cells: String =
                row.iter().map(|cell| format!("<{tag}>{}</{tag}>", Text(cell))).collect();
            self.markup(format_args!("<tr>{cells}</tr>"));
        }
        self.markup(format_args!("</table></div>"));
    }

    /// Named groups of named bars, all to one scale. `None` is out of memory.
    pub fn bars<'a>(
        &mut self,
        groups: impl Iterator<Item = (&'a str, Vec<(&'a str, Option<f64>)>)>,
    ) {
        let groups: Vec<_> = groups.collect();
        let values = groups.iter().flat_map(|(_, bars)| bars).filter_map(|&(_, value)| value);
        let longest = values.fold(1.0, f64::max);
        self.markup(format_args!("<div class=\"card bars\">"));
        for (group, bars) in &groups {
            self.markup(format_args!("<div>{}</div><div>", Text(group)));
            for (series, &(name, value)) in bars.iter().enumerate() {
                let (name, width) = (Text(name), 70.0 * value.unwrap_or(0.0) / longest);
                let value = value.map_or("out of memory".to_owned(), |value| format!("{value:.3}"));
                self.markup(format_args!(
                    "<p><i class=\"series{series}\" style=\"width:{width:.2}%\"></i>\
                     <b>{value}</b> {name}</p>"
                ));
            }
            self.markup(format_args!("</div>"));
        }
        self.markup(format_args!("</div>"));
    }

    /// Opens a drawing under a heading. Each entry of `legend` is a class and what it stands for.
    pub(super) fn begin_figure(&mut self, heading: &str, legend: &[(String, String)], height: f64) {
        self.heading(heading);
        self.markup(format_args!("<div class=\"card\"><p class=\"legend\">"));
        for (class, meaning) in legend {
            self.markup(format_args!("<span><i class=\"{class}\"></i>{}</span>", Text(meaning)));
        }
        self.markup(format_args!(
            "</p><svg viewBox=\"0 0 {WIDTH} {height}\" role=\"img\" aria-label=\"{}\">",
            Text(heading)
        ));
    }

    pub(super) fn label(&mut self, x: f64, y: f64, anchor: &str, text: impl Display) {
        let text = Text(&text.to_string()).to_string();
        self.markup(format_args!(
            "<text x=\"{x:.1}\" y=\"{y:.1}\" text-anchor=\"{anchor}\">{text}</text>"
        ));
    }

    pub(super) fn end_figure(&mut self) {
        self.markup(format_args!("</svg></div>"));
    }
}

/// Displays as HTML that shows exactly this text.
struct Text<'a>(&'a str);

impl Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c {
            '&' | '<' | '>' | '"' | '\'' => write!(f, "&#{};", u32::from(c)),
            _ => f.write_char(c),
        })
    }
}

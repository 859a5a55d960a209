// Draws the charts. Each one's traces and layout are in the JSON script that follows it.
"use strict";

const AXIS_STYLE = {
  automargin: true,
  gridcolor: "#eef1f5",
  zeroline: false,
  ticks: "",
  ticklabelstandoff: 4,
  title: { standoff: 6, font: { size: 11 } },
};
const SHARED_LAYOUT = {
  font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: "#5b6678" },
  margin: { l: 8, r: 12, t: 8, b: 8 },
  showlegend: false, // The page has one legend for each group of charts.
  hovermode: "closest",
  hoverlabel: { bgcolor: "#1b2433", bordercolor: "#1b2433", font: { color: "#fff", size: 12 }, align: "left" },
  barcornerradius: 2,
  bargap: 0.3,
  xaxis: AXIS_STYLE,
  yaxis: AXIS_STYLE,
};
// Plotly's tool bar has a button that uploads the chart to Plotly's cloud.
const CONFIG = { displayModeBar: false, showSendToCloud: false, showTips: false, responsive: true };

function isShown(trace) {
  const checkbox = document.querySelector(`.show-run[data-run="${trace.legendgroup}"]`);
  return checkbox === null || checkbox.checked;
}

function draw(chart) {
  const { traces, layout } = JSON.parse(chart.nextElementSibling.textContent);
  if (chart.parentElement.querySelector(".log-scale:checked")) {
    layout.yaxis.type = "log";
  }
  chart.dataset.drawn = "true";
  return Plotly.react(chart, traces.filter(isShown), { ...layout, template: { layout: SHARED_LAYOUT } }, CONFIG);
}

// Draws from the top, and lets the browser show each chart before the next. Collapsed ones wait until they are opened.
async function drawMissingCharts() {
  document.body.ariaBusy = "true";
  let chart;
  while ((chart = document.querySelector(".chart:not([data-drawn], details:not([open]) .chart)"))) {
    await draw(chart);
    await new Promise((resolve) => setTimeout(resolve));
  }
  document.body.ariaBusy = "false";
}

document.addEventListener("change", ({ target }) => {
  const scope = target.matches(".log-scale") ? target.closest("figure") : document;
  scope.querySelectorAll(".chart").forEach((chart) => delete chart.dataset.drawn);
  drawMissingCharts();
});
document.addEventListener("toggle", drawMissingCharts, { capture: true }); // This event does not bubble.
drawMissingCharts();

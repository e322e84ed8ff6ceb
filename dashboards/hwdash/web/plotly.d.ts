// The part of plotly.js that the page uses. chart.js unpacks it.

declare const Plotly: {
  react(plot: Element, traces: object[], layout: object, config: object): Promise<unknown>;
};

// The part of plotly.js that the page uses. page.html loads it before the modules.

declare const Plotly: {
  newPlot(plot: Element, traces: object[], layout: object, config: object): Promise<unknown>;
  purge(plot: Element): void;
};

// Serves test_wasm_browser.py. Opens a page in Chromium, and prints what it comes to show as JSON.
import { chromium } from "playwright-core";

const [executablePath, url, screenshot, ...files] = process.argv.slice(2);
const args = ["--disable-gpu", "--disable-quic", "--autoplay-policy=no-user-gesture-required"];
const browser = await chromium.launch({ executablePath, args });
try {
  const page = await browser.newPage({ viewport: { width: 1000, height: 700 } });
  const seen = { errors: [], files: [] };
  page.on("pageerror", (error) => seen.errors.push(`${error}`));
  await page.goto(url);
  for (const file of files) {
    await page.locator("#file:enabled").setInputFiles(file);
    await page.getByRole("status").getByText(file.split("/").at(-1)).waitFor();
    const [status] = await page.getByRole("status").allTextContents();
    const segments = await page.locator("#segments li:visible").allTextContents();
    seen.files.push({ status, segments, marked: await page.evaluate(markedColumns) });
  }
  seen.outcome = await page.evaluate(() => globalThis.outcome);
  await page.screenshot({ path: screenshot });
  console.log(JSON.stringify(seen));
} finally {
  await browser.close();
}

// Nothing but the marks of speech reaches the canvas's first row.
function markedColumns() {
  const canvas = document.querySelector("canvas");
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, 1);
  return Array.from({ length: canvas.width }, (_, x) => data[4 * x + 3] > 0);
}

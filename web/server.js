import { api } from '../../scripts/api.js'

async function call(route, body) {
  const post = { method: 'POST', headers: { 'Content-Type': 'application/json' }, body: JSON.stringify(body) }
  const response = await api.fetchApi(route, body && post)
  const answer = await response.json().catch(() => null)
  if (response.ok && answer) return answer
  throw new Error(answer?.error ?? `ComfyUI answered ${route} with ${response.status}.`)
}

export const server = {
  machine: () => call('/stagehand/devices'),
  plan: async (prompt, machine) => (await call('/stagehand/analyze', { prompt, machine })).placement_plan,
  convert: (workflow) => call('/stagehand/convert', { workflow }),
  report: (id) => call(`/stagehand/runs/${encodeURIComponent(id)}`),
  promptOf: async (id) => (await call(`/history/${encodeURIComponent(id)}`))[id]?.prompt[2]
}
